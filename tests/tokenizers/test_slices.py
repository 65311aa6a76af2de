"""A long text gets the same ids in slices as in one piece."""

from contextlib import contextmanager
from itertools import chain
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import backends, files
from tests.support.examples import TEXTS, assistant, user
from tests.support.prompts import prompt_ids
from tests.support.server import load
from tokenwire import TooLargeError, UnsupportedError
from tokenwire_server.prompts.text import encoder as encoding
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.truncation import truncate

RUNS = [
    *filter(None, TEXTS),
    "1",
    "12 ",
    "a",
    " ",
    "\n",
    "=",
    "北",
    "e\u0301",
    "it's ",
    "a.b",
    "- ",
]
long_texts = st.lists(
    st.tuples(st.sampled_from(RUNS), st.sampled_from([1, 3, 70, 400])), min_size=12, max_size=30
).map(lambda runs: "".join((unit * count)[:1500] for unit, count in runs))


@contextmanager
def small_slices():
    with patch.object(slicing, "SLICE", 600), patch.object(encoding, "SLICE", 600):
        yield


def sliced(tokenizer, text, **options):
    parts = list(slicing.encode(tokenizer, text, **options))
    return [list(chain.from_iterable(column)) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize("name", backends.NAMES)
@settings(max_examples=settings().max_examples // 3)
@given(long_texts, st.booleans(), st.booleans())
def test_ids_and_offsets_are_those_of_the_whole(name, text, add_special, parse_special):
    tokenizer = backends.backend(name).tokenizer
    text = text.replace("- ", min(tokenizer.special_tokens, default="- "))
    options = {"add_special": add_special, "parse_special": parse_special}
    try:
        spans = tokenizer.spans(text, **options)
    except UnsupportedError:
        spans = []
    with small_slices():
        ours = sliced(tokenizer, text, **options, with_spans=bool(spans))
    assert ours == [tokenizer.encode(text, **options), spans]


@pytest.mark.parametrize("cache_mib", [0, 8])
@settings(max_examples=settings().max_examples // 3)
@given(long_texts)
def test_a_chat_with_typed_markers_is_the_same(cache_mib, text):
    model = load(files.qwen_folder(), prompt_cache_mib=cache_mib)
    chat = [user(text.replace("- ", "<|im_end|>")), assistant(text[:900]), user("Hi")]
    with small_slices():
        ids = prompt_ids(model, chat)
    assert ids == prompt_ids(load(files.qwen_folder(), prompt_cache_mib=0), chat)


def test_no_call_into_the_tokenizer_gets_much_of_a_long_text():
    tokenizer, text = (
        backends.backend("gpt2").tokenizer,
        "It's 北京 12345, said the fox.\n" * 20_000,
    )
    options = {"add_special": True, "parse_special": True}
    with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as spy:
        ids, _ = sliced(tokenizer, text, **options)
        start = truncate(tokenizer, text, 100_000, **options)
    assert max(len(call.args[0]) for call in spy.call_args_list) < 3 * slicing.SLICE
    assert ids == tokenizer.encode(text, **options)
    assert 99_997 < len(tokenizer.encode(start, **options)) <= 100_000
    assert text.startswith(start)


@pytest.mark.parametrize("character", ["a", " "])
def test_a_text_that_cannot_be_cut_is_refused(server, character):
    with pytest.raises(TooLargeError, match=r"^texts\[0\]: has over 2097152 characters in a row"):
        server.client.count(character * 2_400_000)
