"""The Messages API's own shapes."""

from itertools import groupby

import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support import files
from tests.support.apis import ARGUMENTS, ASK, CALLING, ask, ignored, text_block
from tests.support.examples import assistant, call, user
from tests.support.server import HI, MESSAGES, events
from tokenwire_server.chat.job import Step

MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)


def test_the_events_of_a_message(server):
    ids = server.say(f"<think>\nHm, so.\n</think>\n\nLet me pay.\n{CALLING}")
    server.engine.script[0] = Step(ids[:1], cached_tokens=16)
    sent = events(ask(server, MESSAGES, stream=True))
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(MESSAGE_EVENT.validate_python(own).type for own in sent)]
    assert kinds == ["message_start", *block * 3, "message_delta", "message_stop"]
    prompt = len(server.engine.jobs[-1].prompt.ids)
    for usage in (sent[0]["message"]["usage"], sent[-2]["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (prompt - 16, 16)
    assert (sent[-2]["delta"]["stop_reason"], usage["output_tokens"]) == ("tool_use", len(ids))


def test_a_message_stops_at_a_sequence_and_goes_on_from_a_prefill(server):
    server.say(" b END c")
    message = ask(server, MESSAGES, messages=[*HI, assistant("a")], stop_sequences=["END"]).json()
    assert server.last_prompt().endswith("\n\na")
    assert message["content"] == [text_block(" b ")]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


def test_a_request_shaped_like_claude_codes(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    server.say("Yes.")
    response = server.post(
        f"{MESSAGES}?beta=true",
        system=[text_block("x-anthropic-billing-header: v=1;"), text_block("Rule one.") | cached],
        messages=[
            user([text_block("Hi"), text_block("there")]),
            {"role": "system", "content": "Rule two."},
        ],
        tools=[
            {"name": "later", "input_schema": {}, "defer_loading": True},
            {"type": "web_search_1", "name": "web"},
        ],
        max_tokens=32000,
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking", "keep": "all"}]},
    )
    assert ignored(response) == {
        *("system:billing-header", "system[].cache_control", "context_management"),
        *("tools[].defer_loading", "tools:web_search_1"),
    }
    prompt = server.last_prompt()
    assert [
        word for word in ("Rule one.", "Rule two.", "later", "billing", "web") if word in prompt
    ] == ["Rule one.", "Rule two.", "later"]


def test_the_key_may_come_as_x_api_key(start):
    server = start(api_keys=["key"])
    server.say("Yes.")
    send = lambda key: server.http.post(MESSAGES, json=ASK[MESSAGES], headers={"x-api-key": key})  # noqa: E731
    assert send("key").status_code == 200
    assert (send("no").status_code, send("no").json()["error"]["type"]) == (
        401,
        "authentication_error",
    )


@pytest.mark.parametrize("arguments", ['{"zone": "Zü', '{"zone": oops}}', "[1]}"])
def test_a_streamed_message_with_a_broken_call_does_not_finish(server, arguments):
    server.say(f'<tool_call>{{"name": "pay", "arguments": {arguments}')
    assert events(ask(server, MESSAGES, stream=True))[-1]["type"] == "error"


def test_thinking_that_cannot_be_turned_off_is_named(start):
    server = start(files.folder_for_template(files.trl_templates()["deepseek_r1_distill"]))
    server.say("Yes.")
    response = server.post(MESSAGES, messages=HI, max_tokens=5, thinking={"type": "disabled"})
    assert ignored(response) == {"thinking"}
    assert ignored(server.post(enable_thinking=False)) == {"enable_thinking"}


def test_a_history_that_ends_in_a_call_can_be_counted(server):
    used = {"type": "tool_use", "id": "call00001", "name": "pay", "input": ARGUMENTS}
    counted = server.post(f"{MESSAGES}/count_tokens", messages=[*HI, assistant([used])]).json()
    expected = server.client.tokenize_chat([*HI, assistant("", call("pay", ARGUMENTS))])
    assert counted == {"input_tokens": len(expected.token_ids)}
