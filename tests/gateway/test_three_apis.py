"""What holds for Chat Completions, Responses and Messages alike."""

import json
from itertools import pairwise

import pytest
from anthropic.types import Message
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response

from tests.support import files
from tests.support.apis import ARGUMENTS, ASK, CALLING, ask, ignored, text_block
from tests.support.examples import PAY, assistant, call, mutate, result, user
from tests.support.histories import histories
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, MESSAGES, RESPONSES, events
from tokenwire.errors import InternalError
from tokenwire.wire.messages import read_message
from tokenwire_server.gateway.http import event_stream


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


def as_items(message):
    if message["role"] == "tool":
        output = {"call_id": message["tool_call_id"], "output": message["content"]}
        return [{"type": "function_call_output", **output}]
    items = []
    if thought := message.get("reasoning"):
        content = [text_block(thought, "reasoning_text")]
        items.append({"type": "reasoning", "summary": [], "content": content})
    if message["content"] is not None:
        items.append({"role": message["role"], "content": message["content"]})
    for made in message.get("tool_calls", ()):
        items.append({"type": "function_call", "call_id": made["id"], **made["function"]})
    return items


def as_blocks(message):
    if message["role"] == "tool":
        done = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return user([{"type": "tool_result", **done}])
    if message["role"] != "assistant":
        return message
    blocks = []
    if thought := message.get("reasoning"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": "theirs"})
    if message["content"] is not None:
        blocks.append(text_block(message["content"]))
    for made in message.get("tool_calls", ()):
        name, arguments = made["function"]["name"], json.loads(made["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": made["id"], "name": name, "input": arguments})
    return assistant(blocks)


def fits_every_api(messages):
    """Two of the APIs need ids, and Responses cannot tell where an assistant's message ends."""
    roles = [message["role"] for message in messages]
    return (
        all(message.get("tool_call_id", "given") for message in messages)
        and not any(isinstance(message["content"], list) for message in messages)
        and ("assistant", "assistant") not in pairwise(roles)
    )


@pytest.mark.parametrize("template", ["qwen3_6", "gptoss", "gemma4", "llama3_1", "gemma3"])
def test_every_history_gives_the_same_prompt(start, template):
    server = start(files.folder_for_template(files.trl_templates()[template]))
    server.say("Done.")

    @settings(max_examples=settings().max_examples // 3)
    @given(histories().filter(fits_every_api))
    def check(history):
        # Messages has no role for a developer.
        chat = [m | {"role": m["role"].replace("developer", "system")} for m in history]
        expected = server.client.tokenize_chat(chat).token_ids
        for path, fields in {
            CHAT: {"messages": chat},
            RESPONSES: {"input": [item for message in chat for item in as_items(message)]},
            MESSAGES: {"messages": list(map(as_blocks, chat)), "max_tokens": 9},
        }.items():
            response = server.post(path, **fields)
            assert response.status_code == 200, response.text
            assert list(server.engine.jobs[-1].prompt.ids) == expected, path

    check()


def test_the_service_gets_the_messages_as_they_were_sent(server, monkeypatch):
    """Only the service repairs a history, so that every API gives the same prompt."""
    asked, tokenize_chat = [], server.service.tokenize_chat

    def note(request, caller):
        asked.append(list(request.messages))
        return tokenize_chat(request, caller)

    monkeypatch.setattr(server.service, "tokenize_chat", note)
    late = {"role": "system", "content": "Late."}
    start = [
        assistant("Ahoy."),
        user("One."),
        user("Two."),
        late,
        assistant("So."),
        assistant("Ah."),
    ]
    calls = [call("pay", {}, own) for own in "ab"]
    chat = [*start, user("Pay."), assistant("", *calls)]
    chat += [user("First."), result("B", "b"), user("Hurry."), result("A", "a"), late]
    items = [*start, user("Pay.")]
    items += [{"type": "function_call", "call_id": own["id"], **own["function"]} for own in calls]
    a, b = ({"type": "function_call_output", "call_id": own, "output": own.upper()} for own in "ab")
    items += [user("First."), b, user("Hurry."), a, late]
    used = [{"type": "tool_use", "id": own, "name": "pay", "input": {}} for own in "ab"]
    a, b = ({"type": "tool_result", "tool_use_id": own, "content": own.upper()} for own in "ab")
    mixed = user([text_block("First."), b, text_block("Hurry."), a])
    server.post("/tokenize", messages=chat)
    server.post(f"{RESPONSES}/input_tokens", input=items)
    server.post(
        f"{MESSAGES}/count_tokens", messages=[*start, user("Pay."), assistant(used), mixed, late]
    )
    assert asked == [[read_message(message, "") for message in chat]] * 3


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
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.05)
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


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": [{"role": "boss", "content": "a"}]}, "input[0]"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input[0].content[0].image_url"),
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
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "messages[0].content[0].source"),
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


ODD_VALUES = st.sampled_from([None, True, -1, 2**70, "", "x", [], [None], [[]], {}, {"type": []}])


@given(st.data())
def test_no_damaged_body_is_a_server_error(server, data):
    server.say("Yes.")
    made = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": "{}"}
    used = {"type": "tool_use", "id": "a", "name": "pay", "input": {}}
    done = {"type": "tool_result", "tool_use_id": "a", "content": [text_block("paid")]}
    source = {"type": "content", "content": [text_block("a")]}
    done["content"].append({"type": "document", "source": source})
    custom = {"type": "custom", "name": "a", "format": {"type": "text"}}
    namespace = {"type": "namespace", "name": "n", "tools": [custom]}
    update = {"type": "configuration_update", "tools": {"add": [{"definition": namespace}]}}
    searched = {"type": "web_search_call", "results": [{"url": "a"}]}
    for path, fields in [
        (
            RESPONSES,
            {
                "input": [user([text_block("a", "input_text")]), update, searched, made],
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
        body = mutate(ASK[path] | fields, data, ODD_VALUES)
        assert server.http.post(path, json=body).status_code in (200, 400, 404), body


def test_an_assistants_parts_are_joined_alike(server):
    server.say("Yes.")
    messages = [*HI, assistant([text_block("one"), text_block("two")]), *HI]
    for path, key in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        ask(server, path, **{key: messages})
        assert "one\ntwo" in server.last_prompt()


def test_roles_alternate_for_a_template_that_demands_it(start):
    server = start(files.folder_for_template(files.trl_templates()["gemma3"]))
    server.say("")
    assert server.post(MESSAGES, messages=HI * 2, max_tokens=5).status_code == 200
    empty = server.post(RESPONSES, input="Hi").json()
    assert server.post(RESPONSES, input="Hi", previous_response_id=empty["id"]).status_code == 200
