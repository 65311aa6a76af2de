"""Stop strings that spell special tokens, which a reply's text does not show."""

import pytest

from tests.support import files
from tests.support.server import HI

MODELS = {
    "mistral": (lambda: files.tekken_file(13), "[INST]"),
    "qwen": (files.qwen_folder, "<|im_start|>"),
}


@pytest.fixture(params=MODELS)
def marked(request, start):
    folder, marker = MODELS[request.param]
    return start(folder()), marker


def replies(server, **options):
    """The text, the stop and the number of tokens, which every way of asking must agree on."""
    seen = set()
    for path, body in (
        ("/v1/chat/completions", {"messages": HI}),
        ("/v1/completions", {"prompt": "a"}),
    ):
        reply = server.post(path, **body, **options, max_tokens=40).json()
        choice = reply["choices"][0]
        text = choice["message"]["content"] if "message" in choice else choice["text"]
        assert choice["finish_reason"] == "stop"
        seen.add((text, choice["stop_reason"], reply["usage"]["completion_tokens"]))
    assert len(seen) == 1, seen
    return seen.pop()


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("includes", [True, False])
@pytest.mark.parametrize("shape", ["{}", "{}user", "\n{}"])
def test_a_stop_that_spells_a_token_stops_there(marked, shape, includes, skips):
    server, marker = marked
    stop = shape.format(marker)
    server.say(f"Yes.{stop} and more")
    options = {"include_stop_str_in_output": includes, "skip_special_tokens": skips}
    expected = ("Yes." + stop * includes, stop, len(server.ids(f"Yes.{stop}")))
    assert replies(server, stop=["never", stop], **options) == expected


def test_a_hidden_token_matches_no_other_stop(marked):
    server, marker = marked
    count = len(server.say(f"a{marker}b{marker}"))
    assert replies(server, stop=[marker[:-1], marker[1:], f"{marker}user"]) == ("ab", None, count)


def test_min_tokens_holds_it_back_and_the_spelling_as_text_still_stops(marked):
    server, marker = marked
    server.say(f"a{marker}b{marker}c")
    assert replies(server, stop=marker, min_tokens=2) == ("ab", marker, 4)
    count = len(server.say(server.tokenizer.encode_text(f"a{marker}"), end=False))
    assert replies(server, stop=marker) == ("a", marker, count)


@pytest.mark.parametrize("ignore_eos", [True, False])
def test_the_end_of_sequence_token_is_reported_if_it_was_named(marked, ignore_eos):
    server, _ = marked
    stop = server.tokenizer.spelling(server.eos)
    server.say(f"a{stop}b")
    assert replies(server, stop=stop, ignore_eos=ignore_eos) == ("a", stop, 2)
