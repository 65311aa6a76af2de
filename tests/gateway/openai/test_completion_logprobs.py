"""The names and the offsets of a completion's tokens, whole and streamed."""

import json

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import files
from tests.support.server import COMPLETIONS, events
from tokenwire_server.chat.job import Score, Step


def script(server, ids, top=()):
    """One token to a step, and the same alternatives at every position."""

    def scores(token_ids):
        return [
            Score(i, -9.0, [(other, -1.0 - n) for n, other in enumerate(top)]) for i in token_ids
        ]

    def steps(job):
        first, *rest = (Step([i], scores([i])) for i in (*ids, server.eos))
        if job.sampling.prompt_logprobs is not None:
            first.prompt_scores = scores(job.prompt.ids[1:])
        return [first, *rest]

    server.engine.script_for = steps


def complete(server, prompt, **fields):
    """The text and the columns of logprobs, which a stream must add up to."""
    fields = {"prompt": prompt, "logprobs": 5, "max_tokens": 200, **fields}
    choice = server.post(COMPLETIONS, **fields).json()["choices"][0]
    chunks = events(server.post(COMPLETIONS, **fields, stream=True))[:-1]
    for name, column in choice["logprobs"].items():
        assert [v for chunk in chunks for v in chunk["choices"][0]["logprobs"][name]] == column
    return choice["text"], choice["logprobs"]


@pytest.fixture
def tekken(start):
    return start(files.tekken_file(13))


def test_the_bos_takes_no_room(start):
    script(server := start(files.TEKKEN), [])
    text, columns = complete(server, "The cat sat", echo=True, max_tokens=0)
    assert (text, columns["text_offset"]) == ("The cat sat", [0, 0, 3, 7])


@pytest.mark.parametrize(
    "prompt", ["The cat", "  indented\n\n\n", "<s>struck</s> 🦩鱻 out", "a a a a"]
)
def test_offsets_are_those_of_sentencepiece(start, prompt):
    server = start(files.MISTRAL_V3)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(files.MISTRAL_V3))
    whole = reference.encode_as_offset_mapping(prompt + " sat 🦩")
    ids, count = whole["ids"], len(reference.encode(prompt))
    script(server, ids[count:])
    expected = [0, *(start for start, _ in whole["offsets"]), len(prompt) + 6]
    for sent in (prompt, [1, *ids[:count]]):
        text, columns = complete(server, sent, echo=True)
        assert (text, columns["text_offset"]) == (prompt + " sat 🦩", expected)


def test_an_echo_that_the_tokenizer_normalizes(start):
    core = files.small_tokenizer(["<eos>"])
    core.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Replace("\u200b", "")]
    )
    config = {"eos_token": "<eos>"}
    server = start(
        files.new_folder({"tokenizer.json": core.to_str(), "tokenizer_config.json": config})
    )
    prompt = "the cafe\u0301 is ﬁne and\u200b the end"
    script(server, core.encode(" of it").ids)
    expected = [start for start, _ in core.encode(prompt + " of it").offsets]
    assert complete(server, prompt, echo=True)[1]["text_offset"][:-1] == expected


@given(
    st.lists(
        st.sampled_from(["a", " a", "@", "E", "<", "s", ">", "🦩", "é", 1, 3, 100 + 0xE2]),
        max_size=9,
    ),
    st.booleans(),
)
@example([1, "<"], True)
@example(["<", "s", ">", 1, " a", "@", "@", "E"], True)
def test_generated_tokens_that_are_hidden_broken_or_cut_off(tekken, parts, skips):
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

    reference = tekken.tokenizer.reference.instruct_tokenizer.tokenizer
    ids = [
        i for p in parts for i in ([p] if isinstance(p, int) else reference.encode(p, False, False))
    ]
    script(tekken, ids)
    text, columns = complete(tekken, "x", stop="@@E", skip_special_tokens=skips)
    policy = SpecialTokenPolicy.IGNORE if skips else SpecialTokenPolicy.KEEP
    pieces = [reference.id_to_byte_piece(i, policy) for i in ids]
    for index, offset in enumerate(columns["text_offset"][: len(ids)]):
        if pieces[index]:  # The character that has its first byte.
            expected = (
                len((b"".join(pieces[:index]) + pieces[index][:1]).decode(errors="replace")) - 1
            )
            assert offset == min(expected, len(text))
    assert columns["text_offset"] == sorted(columns["text_offset"])


def test_each_choice_of_a_batch_has_its_own_offsets(tekken):
    script(tekken, tekken.ids(" a"))
    reply = tekken.post(COMPLETIONS, prompt=["a", "a a a"], n=2, echo=True, logprobs=0).json()
    offsets = [choice["logprobs"]["text_offset"] for choice in reply["choices"]]
    assert offsets == [[0, 0, 1, 3]] * 2 + [[0, 0, 1, 3, 5, 7]] * 2


def test_no_two_tokens_share_a_name(start):
    server = start(files.MISTRAL_V3)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(files.MISTRAL_V3))
    byte_a, a, first, second = reference.piece_to_id(["<0x61>", "a", "<0xF0>", "<0x9F>"])
    script(server, [a, second], top=[byte_a, first])
    _, columns = complete(server, "x")
    assert columns["tokens"][:2] == ["a", r"bytes:\x9f"]
    assert json.dumps(columns["top_logprobs"][:2]) == json.dumps(
        [
            {f"token_id:{byte_a}": -1.0, r"bytes:\xf0": -2.0, "a": -9.0},
            {"a": -1.0, r"bytes:\xf0": -2.0, r"bytes:\x9f": -9.0},
        ]
    )
