"""DetokenizeChat reads ids as Chat would have."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.processes import Tokenwire
from tests.support import files
from tests.support.examples import NOTE, assistant, result
from tests.support.replies import FAMILIES, TOOLS, model_of, written
from tests.support.server import HI
from tokenwire import Client, InvalidRequestError, UnsupportedError

CALLING = '<tool_call>\n{"name": "note", "arguments": {"s": "é"}}\n</tool_call>'
_PIECES = ["<think>", "</think>", CALLING, "<tool_call>", "</tool_call>", '{"name": ', "\n", "a 🦩"]


def without_random_ids(reply):
    response = type(reply.response).FromString(reply.response.SerializeToString())
    for own in (response, *response.choices[0].message.tool_calls):
        assert own.id
        own.id = ""
    return response


@given(st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_the_response_is_the_one_that_chat_gives(server, pieces, ends, with_tools):
    ids = server.say("".join(pieces), end=ends)
    options = {"tools": [NOTE] if with_tools else None, "return_token_ids": True}
    expected = server.client.chat(HI, max_tokens=len(ids), **options)
    reply = server.client.detokenize_chat(HI, ids, **options)
    expected.response.ClearField("weights_version")  # No weights gave the caller's ids.
    assert without_random_ids(reply) == without_random_ids(expected)


@pytest.fixture(params=FAMILIES)
def family(request, start):
    return model_of(request.param), start(FAMILIES[request.param][0]()).client


@settings(max_examples=15)
@given(st.data())
def test_any_reply_cut_anywhere_is_accepted_as_history(family, data):
    model, llm = family
    one = written(model, calls=[("note", {"s": "é"})])
    ids = model.tokenizer.encode_text("Wait.") * data.draw(st.booleans())
    ids += one[:-1] * data.draw(st.integers(0, 1)) + one
    ids = ids[: data.draw(st.integers(1, len(ids)) | st.just(len(ids)))]
    reply = llm.detokenize_chat(HI, ids, tools=TOOLS)
    results = [result(f"result {n}", own.id) for n, own in enumerate(reply.tool_calls)]
    prompt = llm.detokenize(
        llm.tokenize_chat([*HI, reply, *(results or HI)], tools=TOOLS).token_ids
    )
    assert all(own["content"] in prompt for own in results)


def test_it_needs_no_engine_and_takes_a_parser_flag():
    command = ("serve", files.qwen_folder(), "--engine", "none", "--tool-call-parser", "hermes")
    with Tokenwire(*command) as server, Client(server.target) as llm:
        ids = llm.tokenize(f"<think>\nHm.\n</think>\n\nWait.\n{CALLING}<|im_end|>").token_ids
        reply = llm.detokenize_chat(HI, ids, tools=[NOTE])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Wait.", "tool_calls")
    assert [(own.name, json.loads(own.arguments)) for own in reply.tool_calls] == [
        ("note", {"s": "é"})
    ]


def test_a_continued_thought_goes_on_as_reasoning(server):
    messages, ids = [*HI, assistant("<think>\nFirst,")], server.ids(" this.</think>So.")
    reply = server.client.detokenize_chat(messages, ids, continue_final_message=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (" this.", "So.", "length")


def test_what_follows_an_end_id_is_not_dropped(server):
    reply = server.client.detokenize_chat(HI, server.ids("a<|im_end|>" + "b " * 600 + "<|im_end|>"))
    assert (reply.text, reply.finish_reason) == ("a" + "b " * 600, "stop")


@pytest.mark.parametrize(
    ("ids", "field"), [([], "token_ids"), ([5, -1], "token_ids[1]"), ([10**6], "token_ids[0]")]
)
def test_bad_ids_are_named(server, ids, field):
    with pytest.raises(InvalidRequestError) as caught:
        server.client.detokenize_chat(HI, ids)
    assert caught.value.field == field


def test_tools_are_refused_if_no_parser_reads_them(start):
    with pytest.raises(UnsupportedError, match="--tool-call-parser"):
        start(tool_call_parser="none").client.detokenize_chat(HI, [5], tools=[NOTE])


@pytest.mark.parametrize("written_as", ['""', "null", '"null"', '" "'])
@pytest.mark.parametrize(
    "shape", ['{"name": "note", "arguments": %s}', '{"arguments": %s, "name": "note"}']
)
def test_no_arguments_are_an_empty_object(server, shape, written_as):
    ids = server.ids(f"<tool_call>\n{shape % written_as}\n</tool_call>")
    assert server.client.detokenize_chat(HI, ids, tools=[NOTE]).tool_calls[0].arguments == "{}"


def test_two_calls_never_share_an_id(start):
    server = start(files.mistral_file(11))
    ids = server.ids("[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{}" * 2)
    first, second = server.client.detokenize_chat(HI, ids, tools=[NOTE]).tool_calls
    assert first.id == "abcdefghi" != second.id
