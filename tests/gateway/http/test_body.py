"""Bodies as people really send them, and bodies that are wrong."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.examples import PAY, TOOL_ROUND, assistant, mutate, user
from tests.support.server import CHAT, COMPLETIONS, HI

MESSAGES = [user("Hi, café\r\n"), assistant("Hello"), user("\ufeffMore")]
PLAIN = {"messages": MESSAGES, "max_tokens": 1}
TEXT = json.dumps(PLAIN, indent=1, ensure_ascii=False)
_NULLABLE = "temperature top_p n stop seed stream stream_options logit_bias logprobs tools user"
_DUMPED = dict.fromkeys(("refusal", "annotations", "audio", "function_call", "tool_calls"))
SAME = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "chunked": [bytes([byte]) for byte in TEXT.encode()],
    "nulls": json.dumps(
        PLAIN | dict.fromkeys([*_NULLABLE.split(), "tool_choice", "response_format"])
    ),
    "sdk dump": json.dumps(PLAIN | {"messages": [MESSAGES[0], MESSAGES[1] | _DUMPED, MESSAGES[2]]}),
    "whole float": json.dumps(PLAIN | {"max_tokens": 1.0}),
    "unknown and neutral fields": json.dumps(
        PLAIN | {"store": True, "best_of": 1, "functions": []}
    ),
}
WRONG = {
    "not valid JSON": TEXT[:-9],
    "truncated": "",
    "must be a JSON object": f"[{TEXT}]",
    "UTF-8": TEXT.replace("\ufeff", "").encode("latin-1"),
    "levels deep": '{"a":' + "[" * 5000 + "]" * 5000 + "}",
    "lone surrogate": json.dumps({"messages": [user("cut \ud83e")]}),
    "invalid character": '{"temperature": NaN}',
    "messages: must be an array, not a string": '{"messages": "Hi"}',
    "best_of: is not supported": json.dumps(PLAIN | {"best_of": 2}),
    "chat_template: is not supported": json.dumps(PLAIN | {"chat_template": "x"}),
    "stream_options: needs stream": json.dumps(PLAIN | {"stream_options": {"include_usage": True}}),
}
EVERYTHING = {
    "model": "test", "messages": TOOL_ROUND, "prompt": [[1, 2], "a"], "tokens": [1], "tools": [PAY],
    "tool_choice": {"type": "function", "function": {"name": "pay"}}, "max_tokens": 2, "n": 2,
    "stop": ["a"], "logit_bias": {"5": 1}, "stream": True,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "chat_template_kwargs": {"enable_thinking": False}, "temperature": 1, "seed": 1,
    "structured_outputs": {}, "stop_token_ids": [3], "logprobs": None, "reasoning_effort": "low",
}  # fmt: skip
_WORDS = ["user", "tool", "function", "text", "required", "object", "<think>", "\ud83e"]
_KEYS = st.sampled_from(["type", "text", "role", "name", "$ref", "json", "regex", "1"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
json_values = st.recursive(
    _SCALARS | st.sampled_from(_WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner),
    max_leaves=6,
)


@pytest.mark.parametrize("name", SAME)
def test_a_body_saved_another_way_gives_the_same_prompt(server, name):
    body = iter(SAME[name]) if name == "chunked" else SAME[name]
    headers = {"content-type": "application/json; charset=utf-8"}
    assert server.http.post(CHAT, content=body, headers=headers).status_code == 200
    prompt = server.client.detokenize(server.engine.jobs[-1].prompt.ids)
    assert server.engine.jobs[-1].prompt.ids == server.client.tokenize_chat(MESSAGES).token_ids
    assert all(message["content"] in prompt for message in MESSAGES)


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_body_gets_a_400_that_names_the_cause(server, cause):
    response = server.http.post(CHAT, content=WRONG[cause])
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_reasoning_is_read_and_written_under_both_names(server):
    def prompt(**reasoning):
        history = [TOOL_ROUND[0], TOOL_ROUND[1] | reasoning, TOOL_ROUND[2]]
        return server.post("/tokenize", messages=history).json()["tokens"]

    assert prompt(reasoning="hm") == prompt(reasoning_content="hm") != prompt()
    server.say("<think>hm</think>7")
    message = server.post().json()["choices"][0]["message"]
    assert message == {
        "role": "assistant",
        "content": "7",
        "reasoning": "hm",
        "reasoning_content": "hm",
    }


def test_tokenize_refuses_to_ignore_a_truncation(server):
    response = server.post("/tokenize", prompt="a b c", truncate_prompt_tokens=1)
    assert response.json()["error"]["param"] == "truncate_prompt_tokens"


def test_an_unknown_route_or_method_says_what_there_is(server):
    assert CHAT in server.post("/v1/audio/speech").json()["error"]["message"]
    response = server.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(("sent", "kept"), [("job-7", True), ("a b=c", False), ("x" * 257, False)])
def test_a_request_id_comes_back_unless_it_could_forge_a_log_line(server, sent, kept):
    response = server.http.post("/tokenize", json={"messages": HI}, headers={"x-request-id": sent})
    assert (response.headers["x-request-id"] == sent) is kept


@settings(max_examples=600)
@given(st.sampled_from([CHAT, CHAT, COMPLETIONS, "/tokenize", "/detokenize"]), st.data())
def test_no_json_causes_a_server_error(server, path, data):
    server.engine.script = [[70], [server.eos]]
    body = {
        key: value for key, value in EVERYTHING.items() if (path, key) != ("/tokenize", "prompt")
    }
    for key in data.draw(
        st.lists(st.sampled_from([*body, *["messages", "tools"] * 5]), min_size=1, max_size=2)
    ):
        body[key] = mutate(body[key], data, json_values)
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    assert response.status_code != 200 or '"server_error"' not in response.text
    if response.status_code == 400 and (param := response.json()["error"]["param"]):
        assert_leads_into(body, param)


def assert_leads_into(body, param):
    """Each step of an error's path is in the body, but for the last, which may be missing."""
    *steps, _ = re.findall(r"\w+", param)
    for step in steps:
        body = body[int(step) if isinstance(body, list) else step]
    assert isinstance(body, dict | list), param


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"tools": [{"function": {"name": 5}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [{"function": {"name": ""}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (
            CHAT,
            {"messages": [assistant("", {"id": 5, "function": {"name": "f"}})]},
            "messages[0].tool_calls[0].id",
        ),
        (
            CHAT,
            {"messages": [user("a") | {"reasoning_content": "b"}]},
            "messages[0].reasoning_content",
        ),
        (CHAT, {"stop": ""}, "stop"),
        (
            CHAT,
            {
                "structured_outputs": {},
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "x"}},
                },
            },
            "response_format",
        ),
        (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 99}, "logprobs"),
    ],
)
def test_an_error_names_a_field_as_the_caller_sent_it(server, path, body, param):
    assert server.post(path, **body).json()["error"]["param"] == param
