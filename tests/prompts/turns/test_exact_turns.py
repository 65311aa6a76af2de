"""However a turn ends, the next prompt extends what was sampled, and the mask is just that."""

import json
from functools import cache
from itertools import compress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import families, files
from tests.support.examples import NOTE, assistant, call, result, user
from tests.support.prompts import prompt_ids, spelled, tokenize_chat
from tests.support.replies import TOOLS, model_of, plan_for, read, written
from tokenwire import InvalidRequestError
from tokenwire_server.prompts.jinja.sandbox import Template

ASKED = [user("Hi")]
# Each shows a turn in its history as it was sampled, or only trims it.
FAMILIES = ["qwen2.5", "qwen3-coder", "llama3.1", "mistral-v13"]
model_of = cache(model_of)


@cache
def byte_ids(family):
    tokenizer = model_of(family).tokenizer
    return {tokenizer.pieces[i]: i for i in range(tokenizer.vocab_size)}


def assert_extends(model, ids, follower, **options):
    """Reads the ids as a reply, and sends it back. Returns the reply's message."""
    prompt = plan_for(model, tools=TOOLS).choices[0].job.prompt.ids
    message = read(model, [ids], tools=TOOLS, return_token_ids=True, **options).message
    history = [*ASKED, message, *follower(message)]
    for with_mask in (False, True):
        response = tokenize_chat(
            model, history, tools=TOOLS, require_token_reuse=True, return_assistant_mask=with_mask
        )
        sampled = list(message.token_ids)
        assert response.result.token_ids[: len(prompt) + len(sampled)] == prompt + sampled
    assert list(compress(response.result.token_ids, response.result.assistant_mask)) == sampled
    return message


def answer(message):
    return [result("ok", made.id) for made in message.tool_calls] or [user("Go on.")]


@pytest.mark.parametrize("family", FAMILIES)
@given(
    text=st.text("ab \n.é北", max_size=12).map("a{}".format),
    lead=st.sampled_from(["", " ", "\n"]),
    cut=st.none() | st.integers(2, 20),
    stop=st.none() | st.sampled_from([".", "b\n", " a", "北"]),
    includes_stop=st.booleans(),
)
def test_a_text_is_kept_however_it_ends(family, text, lead, cut, stop, includes_stop):
    model = model_of(family)
    ids = [byte_ids(family)[bytes([byte])] for byte in (lead + text).encode()]
    ids = [*ids, model.tokenizer.eos_token_id][:cut]
    if stop == " a" and lead == " ":
        stop = None  # Mistral's format cannot show a turn without text.
    options = {"stop": stop, "include_stop_str_in_output": includes_stop}
    assert_extends(model, ids, answer, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_kept_wherever_it_is_cut_off(family):
    model = model_of(family)
    ids = written(model, calls=[("note", {"s": "two words"})])
    for length in range(2, len(ids) + 1):
        message = read(model, [ids[:length]]).message
        # Llama's template makes two turns of a text and a call, which is a rewriting.
        if not (family == "llama3.1" and message.content and message.tool_calls):
            assert_extends(model, ids[:length], answer)


def test_a_stop_inside_a_token_and_a_stop_id_are_kept():
    model = model_of("qwen2.5")
    ids = model.tokenizer.encode_text("It is the time")
    assert assert_extends(model, ids, answer, stop="th").content == "It is "
    assert assert_extends(model, ids, answer, stop_token_ids=ids[-1:]).content == "It is the"


def test_a_call_is_kept_though_the_template_spaces_it_otherwise():
    model = model_of("qwen2.5")
    text = '<tool_call>{"name":"note","arguments":{"s":"a  b"}}</tool_call><|im_end|>'
    ids = model.tokenizer.encode(text, add_special=False, parse_special=True)
    message = assert_extends(model, ids, answer)
    message.tool_calls[0].arguments = json.dumps({"s": "a b"})
    history = [*ASKED, message, *answer(message)]
    assert tokenize_chat(model, history, tools=[NOTE]).token_reuse.reencoded == [1]


def test_ids_never_replace_a_text_that_the_template_moved_into_their_turn():
    model = families.family("gemma4_v5").model
    ids = model.tokenizer.encode_text("Paid. ")
    calling = assistant("So.", call("now", {}))
    history = [*ASKED, calling, result("1"), assistant("Paid. ", token_ids=ids), user("Hi")]
    assert "So." in spelled(model, prompt_ids(model, history))


def test_a_turn_that_shows_no_text_is_kept():
    model = model_of("qwen2.5")
    assert (
        assert_extends(model, model.tokenizer.encode_text("So on"), answer, stop="So").content == ""
    )
    assert_extends(model, [byte_ids("qwen2.5")["北".encode()[:1]]], answer)


def test_ids_bring_nothing_that_the_message_does_not_say(server):
    hidden = assistant("Hi", token_ids=server.ids("Hi. Hidden words"), stop_reason=".")
    added = assistant("Hi", call("note", {}), token_ids=server.ids("Hi"))
    for turn, follower in ((hidden, user("So?")), (added, result("ok"))):
        assert tokenize_chat(server.model, [*ASKED, turn, follower]).token_reuse.reencoded == [1]


def test_a_turn_that_is_continued_stays_open():
    model = model_of("qwen2.5")
    turn = assistant("Hi", token_ids=written(model, "Hi"))
    assert (
        spelled(model, prompt_ids(model, [*ASKED, turn], continue_final_message=True))[-2:] == "Hi"
    )


@pytest.mark.parametrize("version", [2, 3, 7, 13])
def test_a_greeting_without_a_header_is_found(version):
    model = model_of(f"mistral-v{version}")
    ids = written(model, "Yes.")
    history = [*[assistant("Yes.", token_ids=ids), user("Hi")] * 2]
    response = tokenize_chat(model, history, return_assistant_mask=True)
    assert 2 in response.token_reuse.kept
    assert list(compress(response.result.token_ids, response.result.assistant_mask)) == ids * 2


def test_a_stop_comes_back_over_rest(server):
    server.say("It is the time")
    first = server.post(stop="th", return_token_ids=True).json()
    message = first["choices"][0]["message"]
    second = server.post(
        messages=[*ASKED, message, user("So?")], return_token_ids=True, require_token_reuse=True
    )
    before = first["prompt_token_ids"] + message["token_ids"]
    assert second.json()["prompt_token_ids"][: len(before)] == before
    assert "x-tokenwire-ignored" not in second.headers


@pytest.mark.parametrize("edited", ["It is", "It is the time now", "It  is the time", ""])
def test_an_edit_to_a_turn_that_was_cut_off_is_never_undone(server, edited):
    history = [*ASKED, assistant(edited, token_ids=server.ids("It is the time")), user("So?")]
    assert tokenize_chat(server.model, history).token_reuse.reencoded == [1]
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\]\.token_ids: cannot be kept"):
        server.client.chat(history, require_token_reuse=True)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gemma3", "llama3_1"])
def test_keeping_ids_renders_the_conversation_no_more_often(start, name):
    ends = {"gemma3": "<end_of_turn>", "llama3_1": "<|eot_id|>"}
    server = start(
        files.folder_for_template(files.trl_templates()[name], ends.get(name, "<|im_end|>"))
    )

    def renderings(**ids):
        history = [*[user("Is a < b?"), assistant("Yes.", **ids)] * 3, user("So?")]
        tokenize_chat(server.model, history)
        with patch.object(Template, "render", autospec=True, side_effect=Template.render) as spy:
            assert tokenize_chat(server.model, history).token_reuse.kept == [1, 3, 5] * len(ids)
        return spy.call_count

    assert renderings(token_ids=server.say("Yes.")) == renderings()
