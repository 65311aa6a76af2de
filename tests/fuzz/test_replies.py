"""Whatever a model writes is read, sent and taken back without a failure."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.apis import ASK
from tests.support.examples import result, user
from tests.support.families import SYNTAXES, family
from tests.support.prompts import tokenize_chat
from tests.support.replies import gist
from tests.support.server import CHAT, RESPONSES, events

LINE_ENDS = ["\n", "\r", "\n\n", "\x85", "\u2028", "data: [DONE]", "event: error", ": ", "\0"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "pay", "arguments": {']
JSON = ["{", "}", "[", "]", '"', "\\", ":", ",", '"zone"', "1e999", "\\ud83e", "null", "🦩", " a"]


def damaged(ids, spare, data):
    ids = list(ids)
    for _ in range(data.draw(st.integers(0, 5))):
        start = data.draw(st.integers(0, len(ids)))
        insert = st.lists(st.sampled_from(spare) | st.integers(0, 255), max_size=3)
        ids[start : start + data.draw(st.integers(0, 4))] = data.draw(insert)
    return ids or spare[:1]


@settings(max_examples=4 * settings().max_examples)
@given(st.sampled_from(SYNTAXES), st.data())
def test_a_damaged_turn_of_any_format_is_read_and_can_be_sent_back(name, data):
    template = family(name)
    whole, model = template.ids_of(data.draw(st.sampled_from(template.turns))), template.model
    ids = damaged(whole, [*whole, *sorted(model.format.markers.by_id)], data)
    choice = template.read(ids, return_token_ids=True)
    assert gist(template.read(*([token] for token in ids))) == gist(choice)
    answers = [result("ok", call.id) for call in choice.message.tool_calls] or [user("So?")]
    history = [user("Hi"), choice.message, *answers]
    response = tokenize_chat(model, history, tools=template.tools, return_assistant_mask=True)
    tokens, turn = response.result, response.result.message_spans[1]
    assert len(tokens.assistant_mask) == tokens.count
    if response.token_reuse.kept:
        assert tokens.token_ids[turn.start : turn.end] == choice.message.token_ids


def streamed_text(path, response):
    assert len(response.text.splitlines()) == response.text.count("\n")
    data = events(response)
    if path == CHAT:
        assert data.pop() == "[DONE]"
        return "".join(event["choices"][0]["delta"].get("content") or "" for event in data)
    if path == RESPONSES:
        return "".join(
            event["delta"] for event in data if event["type"] == "response.output_text.delta"
        )
    return "".join(event.get("delta", {}).get("text", "") for event in data)


@given(st.lists(st.sampled_from(LINE_ENDS + MARKUP + JSON), min_size=1, max_size=12), st.booleans())
def test_every_api_streams_the_text_that_grpc_gives(server, pieces, ends):
    ids = server.say("".join(pieces), end=ends)
    expected = server.client.chat(**ASK[CHAT], max_tokens=len(ids)).text
    for path, body in ASK.items():
        body = {**body, "max_output_tokens" if path == RESPONSES else "max_tokens": len(ids)}
        assert streamed_text(path, server.post(path, **body, stream=True)) == expected
        whole = server.post(path, **body)
        assert whole.status_code == 200, whole.text
        json.loads(whole.text, parse_constant=int)
