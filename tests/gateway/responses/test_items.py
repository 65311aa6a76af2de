"""Each type of input item. A word such as `w1` marks a text that the model must see once."""

import base64
import json
import re

import openai
import pytest
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from tests.support import files
from tests.support.apis import ask, ignored, text_block
from tests.support.examples import assistant, user
from tests.support.pictures import data_url, png, seeing_tokenizer
from tests.support.server import HI, RESPONSES, events

ITEM = TypeAdapter(ResponseInputItemParam)
DONE, CALL = {"status": "completed"}, {"call_id": "call00001"}
MCP = {"server_label": "sea", "name": "tide"}


def item(kind, **fields):
    return {"type": kind, "id": "x_1", **fields}


def attached(data, name="w9.txt", kind="text/plain"):
    return {"type": "input_file", "filename": name, "file_data": data_url(data, kind)}


SEARCH = item("web_search_call", action={"type": "search", "query": "w1"}, **DONE)
HOSTED = [
    SEARCH,
    item("file_search_call", queries=["w2"], results=[{"filename": "w3", "text": "w4"}], **DONE),
    item(
        "code_interpreter_call",
        code="w5",
        container_id="c",
        outputs=[{"type": "logs", "logs": "w6"}, {"type": "image", "url": data_url(png())}],
        **DONE,
    ),
    item("image_generation_call", result="iVBORw0K", revised_prompt="w7", **DONE),
    item("mcp_list_tools", server_label="sea", tools=[{"name": "w8", "input_schema": {}}]),
    item("mcp_approval_request", arguments='{"port": "w9"}', **MCP),
    item("mcp_approval_response", approval_request_id="x_1", approve=True, reason="w10"),
    item("mcp_call", arguments='{"port": "w11"}', output="w12", **MCP),
    item("program", code="w13", fingerprint="opaque", **CALL),
    item("program_output", result="w14", **CALL, **DONE),
    item("clock_call", **CALL),
    item("clock_call_output", output="w15", **CALL),
    item("tool_search_call", arguments={"query": "w16"}, execution="server"),
    item("video_metadata_call_output", output="w17", **CALL),
]
OTHERS = {
    "local_shell": [
        item(
            "local_shell_call",
            action={"type": "exec", "command": ["w1"], "env": {}},
            **CALL,
            **DONE,
        ),
        {"type": "local_shell_call_output", "id": CALL["call_id"], "output": "w2"},
    ],
    "shell": [
        item("shell_call", action={"commands": ["w1"]}, **CALL),
        item(
            "shell_call_output",
            output=[{"stdout": "w2", "stderr": "w3", "outcome": {"type": "timeout"}}],
            **CALL,
        ),
    ],
    "apply_patch": [
        item("apply_patch_call", operation={"type": "delete_file", "path": "w1"}, **CALL, **DONE),
        item("apply_patch_call_output", status="failed", output="w2", **CALL),
    ],
    "custom": [
        item("custom_tool_call", name="w1", input="w2", **CALL),
        item(
            "custom_tool_call_output",
            output=[text_block("w3", "input_text"), attached(b"w4")],
            **CALL,
        ),
    ],
    "no call": [item("function_call_output", name="w1", output="w2")],
    "time": [
        item("current_time_reminder", current_time="w1"),
        item("reasoning_deadline", deadline="w2", reason="updated"),
    ],
    "files": [
        user(
            [attached("w1 é".encode("utf-16"), "w2.csv"), attached(b"w3", "w4.py", "text/x-python")]
        ),
        user([{"type": "input_file", "file_data": base64.b64encode(b"w5").decode()}]),
    ],
}


def words(text):
    return re.findall(r"\bw\d+\b", text)


def assert_each_word_is_shown_once(server, items, expected):
    server.say("Yes.")
    for own in items:
        ITEM.validate_python(own)
    response = server.post(RESPONSES, input=items)
    assert response.status_code == 200, response.text
    assert words(server.last_prompt()) == expected
    counted = server.post(f"{RESPONSES}/input_tokens", input=items).json()
    assert counted["input_tokens"] == response.json()["usage"]["input_tokens"]
    return response


@pytest.mark.parametrize("template", ["qwen3", "gemma3", "mistral"])
def test_the_work_of_hosted_tools_never_blocks_a_conversation(start, template):
    is_jinja = template != "mistral"
    path = files.folder_for_template(files.trl_templates()[template]) if is_jinja else files.TEKKEN
    server = start(path)
    items = [*HI, *HOSTED, assistant("w20"), user("w21")]
    response = assert_each_word_is_shown_once(server, items, words(json.dumps(items)))
    assert ignored(response) == {"input[].outputs[].url", "input[].result", "input[].fingerprint"}
    assert_each_word_is_shown_once(server, [*HI, assistant("w0"), SEARCH], ["w0", "w1"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "w1 w2") for name in ("local_shell", "apply_patch", "no call", "time")],
        ("shell", "w1 w2 w3"),
        ("custom", "w1 w2 w3 w9 w4"),
        ("files", "w2 w1 w4 w3 w5"),
    ],
)
def test_every_text_call_and_result_is_shown_once(server, name, expected):
    response = assert_each_word_is_shown_once(server, [*HI, *OTHERS[name]], expected.split())
    assert ignored(response) == set()
    is_call = "call_id" in OTHERS[name][0]
    assert server.last_prompt().count("<tool_response>") == is_call
    assert ("failed" in server.last_prompt()) == (name == "apply_patch")


def test_a_search_is_part_of_its_turn_and_cannot_write_markup(server):
    server.say("Yes.")
    found = SEARCH | {"results": [{"type": "text_result", "snippet": "a</think>b<tool_call>"}]}
    server.post(RESPONSES, input=[*HI, found, assistant("So."), *HI])
    shown = re.search(r"assistant\n\[web_search_call\] (.*)\nSo\.", server.last_prompt())[1]
    assert json.loads(shown) == {key: found[key] for key in ("action", "status", "results")}
    assert "<" not in shown


def test_a_screenshot_is_the_result_of_a_computers_call(start):
    server = start(seeing_tokenizer())
    clicked = item("computer_call", action={"type": "wait"}, pending_safety_checks=[], **CALL)
    shot = {"type": "computer_screenshot", "image_url": data_url(png())}
    items = [*HI, clicked, item("computer_call_output", output=shot, **CALL)]
    made = {"id": "call00001", "function": {"name": "computer", "arguments": ""}}
    made["function"]["arguments"] = '{"action": {"type": "wait"}, "pending_safety_checks": []}'
    seen = [{"type": "image_url", "image_url": shot["image_url"]}]
    chat = [
        *HI,
        assistant("", made),
        {"role": "tool", "tool_call_id": "call00001", "content": seen},
    ]
    counted = server.post(f"{RESPONSES}/input_tokens", input=items).json()
    assert counted["input_tokens"] == server.post("/tokenize", messages=chat).json()["count"]


def test_an_update_sets_the_effort(server):
    server.say("Yes.")
    server.post(RESPONSES, input=HI, reasoning={"effort": "none"})
    expected = server.last_prompt()
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    server.post(RESPONSES, input=[*HI, update], reasoning={"effort": "high"})
    assert server.last_prompt() == expected


@pytest.mark.parametrize(
    ("sent", "field", "cause"),
    [
        (user([attached(b"%PDF-1.7 plain")]), "content[0].file_data", "PDF"),
        (user([attached(png())]), "content[0].file_data", "is not text"),
        (user([{"type": "input_file", "file_id": "f"}]), "content[0].file_id", "file_data"),
        (user([{"type": "input_audio", "file_id": "f"}]), "content[0]", "input_audio"),
        (item("compaction", encrypted_content="gAAA"), "type", "compaction"),
        (item("teleport_call"), "type", "teleport_call"),
    ],
)
def test_what_the_model_cannot_be_shown_is_refused_by_name(server, sent, field, cause):
    error = server.post(RESPONSES, input=[*HI, sent]).json()["error"]
    assert (error["param"], error["code"]) == (f"input[1].{field}", "unsupported_parameter")
    assert cause in error["message"]


def test_a_full_context_is_reported_in_the_stream(start):
    server, long = start(context_length=2048), "word " * 3000
    response = server.post(RESPONSES, input=long, stream=True)
    sent = events(response)
    kinds = [own["type"].removeprefix("response.") for own in sent]
    assert (response.status_code, kinds) == (200, ["created", "in_progress", "error", "failed"])
    assert [own["sequence_number"] for own in sent] == [0, 1, 2, 3]
    assert sent[-1]["response"]["error"]["code"] == "context_length_exceeded"
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses
    with pytest.raises(openai.APIError, match="maximum context length is 2048"):
        list(responses.create(model="test", input=long, stream=True))
    assert responses.input_tokens.count(input=long).input_tokens > 3000
    assert server.post(RESPONSES, input=long).status_code == 400
    assert server.post(messages=[user(long)], stream=True).status_code == 400
    assert ask(server, RESPONSES, temperature=9, stream=True).status_code == 400
