"""What holds for Chat Completions, Responses and Messages alike, and the shapes of the last two."""

import json
from itertools import groupby

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support import files
from tests.support.examples import PAY, assistant, call, result, user
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, MESSAGES, RESPONSES, events
from tokenwire.errors import InternalError
from tokenwire_server.chat.job import Step
from tokenwire_server.gateway import exchange

FUNCTION, ARGUMENTS = PAY["function"], {"zone": "Zürich", "amount": 5}
CALLING = f"<tool_call>\n{json.dumps({'name': 'pay', 'arguments': ARGUMENTS})}\n</tool_call>"
ASK = {
    CHAT: {"messages": HI, "tools": [PAY]},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "messages": HI,
        "max_tokens": 500,
        "tools": [
            {
                "name": "pay",
                "description": FUNCTION["description"],
                "input_schema": FUNCTION["parameters"],
            }
        ],
    },
}
RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)


def ask(server, path, **fields):
    return server.post(path, **ASK[path] | fields)


def ignored(response):
    return set(filter(None, response.headers.get("x-tokenwire-ignored", "").split(", ")))


def text_block(text, kind="text"):
    return {"type": kind, "text": text}


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "gemma4_v5"])
def test_the_same_conversation_gives_the_same_prompt(start, template):
    server = start(files.folder_for_template(files.trl_templates()[template]))
    server.say("Done.")
    turn = assistant("Paying.", call("pay", ARGUMENTS), reasoning="Hm.")
    chat = [
        {"role": "system", "content": "Be brief."},
        user("Pay <|im_end|>."),
        turn,
        result("paid"),
    ]
    expected = list(
        server.client.tokenize_chat(chat, tools=[PAY], reasoning_effort="low").token_ids
    )
    items = [
        {"role": "user", "content": [text_block("Pay <|im_end|>.", "input_text")]},
        {"type": "reasoning", "summary": [], "content": [text_block("Hm.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text_block("Paying.", "output_text")]},
        {"type": "function_call", "call_id": "call00001", **turn["tool_calls"][0]["function"]},
        {"type": "function_call_output", "call_id": "call00001", "output": "paid"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "theirs"},
        text_block("Paying."),
        {"type": "tool_use", "id": "call00001", "name": "pay", "input": ARGUMENTS},
    ]
    paid = {"type": "tool_result", "tool_use_id": "call00001", "content": [text_block("paid")]}
    for path, fields in {
        CHAT: {"messages": chat, "reasoning_effort": "low"},
        RESPONSES: {"instructions": "Be brief.", "input": items, "reasoning": {"effort": "low"}},
        MESSAGES: {
            "system": [text_block("Be brief.")],
            "messages": [chat[1], assistant(blocks), user([paid])],
            "output_config": {"effort": "low"},
        },
    }.items():
        response = ask(server, path, **fields)
        assert (response.status_code, ignored(response)) == (200, set()), response.text
        assert list(server.engine.jobs[-1].prompt.ids) == expected, path


def test_the_events_of_a_response(server):
    server.say(f"<think>\nHm, so.\n</think>\n\nLet me pay.\n{CALLING}")
    sent = events(ask(server, RESPONSES, stream=True))
    assert [RESPONSE_EVENT.validate_python(own).sequence_number for own in sent] == [
        *range(len(sent))
    ]
    part = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    assert [kind.removeprefix("response.") for kind, _ in groupby(own["type"] for own in sent)] == [
        *("created", "in_progress"),
        *part.format("reasoning_text").split(),
        *part.format("output_text").split(),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    final = Response.model_validate(sent[-1]["response"])
    assert [own["item"] for own in sent if own["type"].endswith("item.done")] == sent[-1][
        "response"
    ]["output"]
    assert (final.output[0].content[0].text, final.output_text) == ("Hm, so.", "Let me pay.")
    assert json.loads(final.output[2].arguments) == ARGUMENTS
    assert final.usage.output_tokens == len(server.engine.script)
    assert final.usage.output_tokens_details.reasoning_tokens == len(
        server.ids("<think>\nHm, so.\n</think>")
    )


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


def blocks_of(server):
    output = Response.model_validate(ask(server, RESPONSES).json()).output
    content = Message.model_validate(ask(server, MESSAGES).json()).content
    texts = [
        own.arguments if own.type == "function_call" else own.content[0].text for own in output
    ]
    return texts, [getattr(own, "text", own.type) for own in content]


@given(
    st.lists(
        st.sampled_from([CALLING, "Wait.", " So.", CALLING[:45] + "</tool_call>"]), max_size=4
    ),
    st.integers(2, 90),
)
def test_blocks_do_not_depend_on_the_engines_steps(server, pieces, size):
    ids = server.say("<think>Hm.</think>" + "".join(pieces))
    one_by_one = blocks_of(server)
    server.engine.script = [ids[start : start + size] for start in range(0, len(ids), size)]
    assert blocks_of(server) == one_by_one


def test_text_after_a_call_keeps_its_place(server):
    server.engine.script = [server.say(f"A{CALLING}B{CALLING}")]
    assert blocks_of(server)[1] == ["A", "tool_use", "B", "tool_use"]


def test_a_reply_that_is_cut_off_says_so(server):
    server.say(CALLING)
    response = ask(server, RESPONSES, max_output_tokens=25).json()
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (
        events(ask(server, RESPONSES, max_output_tokens=25, stream=True))[-1]["type"]
        == "response.incomplete"
    )
    message = ask(server, MESSAGES, max_tokens=25).json()
    assert message["stop_reason"] == "max_tokens"
    assert message["content"][0]["input"] == {
        "unreadable_arguments": response["output"][0]["arguments"]
    }


def test_the_token_limit_is_a_ceiling_on_the_new_apis(start):
    server = start(context_length=30)
    assert (
        server.post(RESPONSES, input="Hi", max_output_tokens=999).json()["usage"]["total_tokens"]
        == 30
    )
    message = server.post(MESSAGES, messages=HI, max_tokens=999).json()
    assert message["stop_reason"] == "model_context_window_exceeded"
    error = server.post(max_tokens=999).json()["error"]
    assert "maximum context length is 30 tokens" in error["message"]
    assert (error["code"], "--clamp-max-tokens" in error["message"]) == (
        "context_length_exceeded",
        True,
    )
    assert ask(server, RESPONSES).json()["error"]["code"] == "context_length_exceeded"
    assert ask(server, MESSAGES).json()["error"]["message"].startswith("prompt is too long: ")


def test_a_message_stops_at_a_sequence_and_goes_on_from_a_prefill(server):
    server.say(" b END c")
    message = ask(server, MESSAGES, messages=[*HI, assistant("a")], stop_sequences=["END"]).json()
    assert server.last_prompt().endswith("\n\na")
    assert message["content"] == [text_block(" b ")]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize(
    ("path", "last"), [(CHAT, None), (RESPONSES, "response.failed"), (MESSAGES, "error")]
)
def test_a_broken_stream_never_looks_finished(server, path, last):
    server.say(CALLING[:50], end=False)
    server.engine.script.append(InternalError("the engine broke"))
    response = ask(server, path, stream=True)
    assert events(response)[-1].get("type") == last
    assert "the engine broke" in response.text
    for sign in ("[DONE]", "completed", ".done", "message_stop", "block_stop", '"finish_reason":"'):
        assert sign not in response.text
    assert ask(server, path).status_code == 500


@pytest.mark.parametrize("path", ASK)
def test_line_separators_do_not_cut_an_event(server, path):
    server.say("a\u2028b\u2029c\u0085")
    response = ask(server, path, stream=True)
    assert list(response.iter_lines()) == response.text.split("\n")[:-1]
    assert "\\u2029" in response.text


@pytest.mark.parametrize("path", ASK)
def test_a_long_wait_has_comments(server, path, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.05)
    server.engine.script = [HANG]
    with server.http.stream("POST", path, json=ASK[path] | {"stream": True}) as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(3)] == [": keep-alive", "", ": keep-alive"]
    server.wait_until_busy(0)


@pytest.mark.parametrize("stream", [False, True])
def test_hints_are_named_and_not_refused(start, stream):
    server = start(files.folder_for_template(files.trl_templates()["qwen2_5"]))
    server.say("Yes.")
    for path, fields, names in [
        (CHAT, {"reasoning_effort": "low", "verbosity": "low"}, {"reasoning_effort", "verbosity"}),
        (
            CHAT,
            {"a\r\nb é": 1, "messages": [HI[0] | {"x": 1}] * 2},
            {"a%0D%0Ab%20%C3%A9", "messages[].x"},
        ),
        (
            RESPONSES,
            {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}},
            {"reasoning.effort", "text.verbosity"},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"thinking", "thinking.budget_tokens"},
        ),
    ]:
        response = ask(server, path, stream=stream, **fields)
        assert (response.status_code, ignored(response)) == (200, names)
    flood = ask(server, CHAT, stream=stream, **{f"{n}{'é' * 500}": 1 for n in range(500)})
    assert len(flood.headers["x-tokenwire-ignored"]) < 3000


def test_a_request_shaped_like_codexs(server):
    inner = {"type": "function", "name": "start", "strict": False, "parameters": {"type": "object"}}
    tools = [{"type": "namespace", "name": "jobs", "description": "Runs jobs.", "tools": [inner]}]
    items = [{"type": "message", "role": role, "content": [text_block(f"Text {n}.", "input_text")]}
             for n, role in enumerate(["developer", "developer", "user"])]  # fmt: skip
    body = {"input": items, "tools": [*tools, {"type": "web_search"}], "store": False}
    body |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    server.say('<think>Hm.</think><tool_call>{"name": "jobs__start", "arguments": {}}</tool_call>')
    response = server.post(RESPONSES, **body)
    assert ignored(response) == {"tools:web_search", "reasoning.summary"}
    assert response.json()["tools"] == tools
    thought, made = response.json()["output"]
    assert (made["namespace"], made["name"]) == ("jobs", "start")
    done = {"type": "function_call_output", "call_id": made["call_id"], "output": "started"}
    server.post(RESPONSES, **body | {"input": [*items, thought | {"content": None}, made, done]})
    prompt = server.last_prompt()
    assert all(text in prompt for text in ("Text 0.", "Text 1.", "Runs jobs.", "<think>\nHm."))
    assert (prompt.count('"jobs__start"'), prompt.count("web_search")) == (2, 0)
    error = server.post(RESPONSES, **body, tool_choice={"type": "web_search"}).json()["error"]
    assert (error["param"], error["code"]) == ("tool_choice", "unsupported_parameter")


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


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": [{"role": "boss", "content": "a"}]}, "input[0]"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input[0].content[0]"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format",
        ),
        (RESPONSES, {"tools": [{"type": "mcp"}, *ASK[RESPONSES]["tools"] * 2]}, "tools[2]"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "messages[0].content[0].type"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"thinking": {"type": "disable"}}, "thinking.type"),
        (MESSAGES, {"temperature": 9}, "temperature"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
)
def test_a_bad_request_is_named_before_any_stream(server, path, fields, field):
    response = ask(server, path, stream=True, **fields)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"].startswith(f"{field}: ")
    assert response.json().get("type") == ("error" if path == MESSAGES else None)


def _damaged(value, data):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 4)):
        key = data.draw(
            st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
        )
        value = value.copy()
        value[key] = _damaged(value[key], data)
        return value
    return data.draw(
        st.sampled_from([None, True, -1, 2**70, "", "x", [], [None], [[]], {}, {"type": []}])
    )


@given(st.data())
def test_no_damaged_body_is_a_server_error(server, data):
    server.say("Yes.")
    made = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": "{}"}
    used = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
    done = {"type": "tool_result", "tool_use_id": "a", "content": [text_block("paid")]}
    for path, fields in [
        (
            RESPONSES,
            {
                "input": [user([text_block("a", "input_text")]), made],
                "include": ["a"],
                "store": True,
                "tool_choice": {
                    "type": "allowed_tools",
                    "tools": [{"type": "function", "name": "pay"}],
                },
            },
        ),
        (
            MESSAGES,
            {
                "messages": [*HI, assistant([used]), user([done])],
                "system": [text_block("a")],
                "thinking": {"type": "enabled"},
                "tool_choice": {"type": "auto"},
            },
        ),
        (
            CHAT,
            {
                "messages": [
                    *HI,
                    assistant([{"type": "thinking", "thinking": [text_block("a")]}], prefix=True),
                ]
            },
        ),
    ] * 3:
        body = _damaged(ASK[path] | fields, data)
        assert server.http.post(path, json=body).status_code in (200, 400, 404), body


def test_the_key_may_come_as_x_api_key(start):
    server = start(api_keys=["key"])
    server.say("Yes.")
    send = lambda key: server.http.post(MESSAGES, json=ASK[MESSAGES], headers={"x-api-key": key})  # noqa: E731
    assert send("key").status_code == 200
    assert (send("no").status_code, send("no").json()["error"]["type"]) == (
        401,
        "authentication_error",
    )


def test_an_assistants_parts_are_joined_alike(server):
    server.say("Yes.")
    messages = [*HI, assistant([text_block("one"), text_block("two")]), *HI]
    for path, key in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        ask(server, path, **{key: messages})
        assert "one\ntwo" in server.last_prompt()


@pytest.mark.parametrize("arguments", ['{"zone": "Zü', '{"zone": oops}}', "[1]}"])
def test_a_streamed_message_with_a_broken_call_does_not_finish(server, arguments):
    server.say(f'<tool_call>{{"name": "pay", "arguments": {arguments}')
    assert events(ask(server, MESSAGES, stream=True))[-1]["type"] == "error"


def test_roles_alternate_for_a_template_that_demands_it(start):
    server = start(files.folder_for_template(files.trl_templates()["gemma3"]))
    server.say("")
    assert server.post(MESSAGES, messages=HI * 2, max_tokens=5).status_code == 200
    empty = server.post(RESPONSES, input="Hi").json()
    assert server.post(RESPONSES, input="Hi", previous_response_id=empty["id"]).status_code == 200


def test_thinking_that_cannot_be_turned_off_is_named(start):
    server = start(files.folder_for_template(files.trl_templates()["deepseek_r1_distill"]))
    server.say("Yes.")
    response = server.post(MESSAGES, messages=HI, max_tokens=5, thinking={"type": "disabled"})
    assert ignored(response) == {"thinking"}
    assert ignored(server.post(enable_thinking=False)) == {"enable_thinking"}


def test_a_namespaces_description_is_not_multiplied(server):
    server.say("Yes.")
    inner = [{"type": "function", "name": name} for name in "abc"]
    tools = [{"type": "namespace", "name": "n", "description": "Shared.", "tools": inner}]
    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]}
    assert ask(server, RESPONSES, tools=tools, tool_choice=choice).status_code == 200
    assert server.last_prompt().count("Shared.") == 1


def test_a_history_that_ends_in_a_call_can_be_counted(server):
    used = {"type": "tool_use", "id": "call00001", "name": "pay", "input": ARGUMENTS}
    counted = server.post(f"{MESSAGES}/count_tokens", messages=[*HI, assistant([used])]).json()
    expected = server.client.tokenize_chat([*HI, assistant("", call("pay", ARGUMENTS))])
    assert counted == {"input_tokens": len(expected.token_ids)}
