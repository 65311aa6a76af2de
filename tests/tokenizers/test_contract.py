"""What every backend must do. Add a new one to tests/support/backends.py to run it here."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import backends
from tests.support.examples import TEXTS, texts
from tokenwire_server.tokenizers.decoding import decode
from tokenwire_server.tokenizers.truncation import truncate

PLAIN = {"add_special": False, "parse_special": False}


@pytest.fixture(scope="module", params=backends.NAMES)
def backend(request):
    return backends.backend(request.param)


def whole(tokenizer, ids, skip_special=False, context=()):
    decoder = tokenizer.decoder(skip_special=skip_special, context=context)
    return decode(decoder, ids) + decoder.flush()


def a_marker(tokenizer):
    markers = tokenizer.special_tokens.items()
    return next((text, i) for text, i in markers if i != tokenizer.unknown_token_id)


def has_no_marker(tokenizer, text):
    return not any(marker in text for marker in tokenizer.special_tokens)


@given(texts)
def test_ids_are_the_references(backend, text):
    tokenizer = backend.tokenizer
    assume(has_no_marker(tokenizer, text))
    for parse_special in (False, True):
        encode = {"text": text, "parse_special": parse_special}
        assert tokenizer.encode(**encode, add_special=False) == backend.encode(text)
        assert tokenizer.encode(**encode, add_special=True) == backend.wrap(text)


@given(texts)
def test_text_is_the_references(backend, text):
    ids = backend.encode(text)
    assume(not backend.tokenizer.special_ids & set(ids))
    assert whole(backend.tokenizer, ids) == backend.decode(ids)


@given(st.data())
def test_streamed_text_equals_the_whole_at_every_split(backend, data):
    tokenizer = backend.tokenizer
    any_id = st.integers(0, tokenizer.vocab_size - 1).filter(tokenizer.has)
    runs = texts.map(backend.encode) | st.lists(any_id | st.integers(3, 255), max_size=6)
    ids = [i for run in data.draw(st.lists(runs, max_size=3)) for i in run][:40]
    skip_special = data.draw(st.booleans())
    expected = whole(tokenizer, ids, skip_special)
    for cut in range(len(ids) + 1):
        head = decode(tokenizer.decoder(skip_special=skip_special), ids[:cut])
        assert head + whole(tokenizer, ids[cut:], skip_special, ids[:cut]) == expected


def test_a_marker_is_read_only_on_request(backend):
    tokenizer = backend.tokenizer
    marker, token_id = a_marker(tokenizer)
    text = f"one {marker} two"
    assert tokenizer.encode(text, add_special=False, parse_special=True).count(token_id) == 1
    as_text = tokenizer.encode(text, **PLAIN)
    assert token_id not in as_text
    if backend.lossless:
        assert whole(tokenizer, as_text) == text


def test_special_tokens_can_be_shown_or_skipped(backend):
    marker, token_id = a_marker(backend.tokenizer)
    ids = [token_id, *backend.encode("ok"), token_id]
    assert whole(backend.tokenizer, ids, skip_special=True) == "ok"
    assert whole(backend.tokenizer, ids).replace(" ", "") == f"{marker}ok{marker}"


@pytest.mark.parametrize("text", TEXTS)
def test_pieces_join_to_the_text(backend, text):
    tokenizer, ids = backend.tokenizer, backend.encode(text)
    joined = b"".join(tokenizer.pieces[i] for i in ids).decode()
    expected = text if backend.lossless else whole(tokenizer, ids)
    assert joined in (expected, f" {expected}")


@given(texts)
def test_offsets_are_ordered_code_points(backend, text):
    tokenizer = backend.tokenizer
    spans = tokenizer.spans(text, add_special=True, parse_special=True)
    assert len(spans) == len(tokenizer.encode(text, add_special=True, parse_special=True))
    assert all(0 <= start <= end <= len(text) for start, end in spans)
    assert [start for start, _ in spans] == sorted(start for start, _ in spans)


def test_offsets_point_at_the_token(backend):
    text = "🦩 é the"
    start, end = backend.tokenizer.spans(text, **PLAIN)[-1]
    assert end == len(text)
    assert text[start:end].strip() == whole(backend.tokenizer, backend.encode(text)[-1:]).strip()


@given(texts, st.integers(2, 12))
def test_a_cut_text_is_a_start_that_fits(backend, text, budget):
    switches = {"add_special": True, "parse_special": False}
    cut = truncate(backend.tokenizer, text, budget, **switches)
    assert text.startswith(cut)
    assert len(backend.tokenizer.encode(cut, **switches)) <= budget


def test_a_cut_text_uses_its_budget(backend):
    cut = truncate(backend.tokenizer, "the dog and the cat " * 20, 17, **PLAIN)
    assert len(backend.encode(cut)) == 17


def test_threads_share_a_tokenizer_without_changing_it(backend):
    text = "one two three " * 200

    def work(number):
        if number % 2:
            truncate(backend.tokenizer, text, 5, **PLAIN)
        return backend.tokenizer.encode(text, add_special=False, parse_special=number % 3 == 0)

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(48))) == [backend.encode(text)] * 48


def test_an_id_beyond_the_vocabulary_is_unknown_and_has_no_text(backend):
    tokenizer = backend.tokenizer
    assert tokenizer.has(tokenizer.vocab_size - 1)
    assert not tokenizer.has(tokenizer.vocab_size)
    assert not tokenizer.has(-1)
    assert whole(tokenizer, [*backend.encode("ok"), tokenizer.vocab_size]) == "ok"


def test_fingerprints_tell_vocabularies_apart():
    names = ["gpt2", "smollm2", "t5", "bert", "tokenizer.model.v1", "tekken_240718.json", "byte"]
    assert len({backends.backend(name).tokenizer.fingerprint for name in names}) == len(names)
