"""Each type of content block. A word such as `w1` marks a text that the model must see once."""

import json
import re

import pytest
from anthropic.types.beta import BetaContentBlockParam
from pydantic import TypeAdapter

from tests.support import files
from tests.support.apis import ignored, text_block
from tests.support.examples import assistant, call, result, user
from tests.support.pictures import data_url, png, seeing_tokenizer, url_part
from tests.support.server import HI, MESSAGES

BLOCK = TypeAdapter(BetaContentBlockParam)
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}
USED = {"type": "tool_use", "id": "call00001", "name": "pay", "input": {}}


def document(source, **more):
    return {"type": "document", "source": source, **more}


def plain(text, **more):
    return document({"type": "text", "media_type": "text/plain", "data": text}, **more)


def answer(content=None, kind="tool_result", **more):
    return {"type": kind, "tool_use_id": "call00001", "content": content, **more}


def hosted(tool, content):
    return answer(content, f"{tool}_tool_result")


def system(*blocks, **more):
    return {"role": "system", "content": [*blocks], **more}


TEXTS = [
    plain("w3", title="w1", context="w2"),
    document({"type": "content", "content": [text_block("w4"), text_block("w5")]}),
    document({"type": "content", "content": "w6"}),
    {"type": "search_result", "title": "w7", "source": "w8", "content": [text_block("w9")]},
]
RAN = {"return_code": 0, "stderr": "", "content": []}
HOSTED = [
    {"type": "server_tool_use", "id": "call00001", "name": "web_search", "input": {"query": "w1"}},
    hosted(
        "web_search",
        [{"type": "web_search_result", "title": "w2", "url": "w3", "encrypted_content": "x"}],
    ),
    hosted("web_search", {"type": "web_search_tool_result_error", "error_code": "unavailable"}),
    hosted("web_fetch", {"type": "web_fetch_result", "url": "w4", "content": plain("w5")}),
    hosted("web_fetch", {"type": "web_fetch_result", "url": "w6", "content": document(PDF)}),
    hosted("code_execution", {"type": "code_execution_result", "stdout": "w7", **RAN}),
    hosted("bash_code_execution", {"type": "bash_code_execution_result", "stdout": "w8", **RAN}),
    hosted(
        "text_editor_code_execution",
        {"type": "text_editor_code_execution_view_result", "file_type": "text", "content": "w9"},
    ),
    hosted("advisor", {"type": "advisor_result", "text": "w10"}),
    {"type": "mcp_tool_listing", "mcp_server_name": "w11", "tools": []},
    {"type": "mcp_tool_use", "id": "call00001", "name": "w12", "server_name": "sea", "input": {}},
    hosted("mcp", [text_block("w13")]),
    {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
    {"type": "compaction", "content": "w14"},
]


def words(text):
    return re.findall(r"w\d+", text)


def send(server, *messages, **fields):
    server.say("Yes.")
    return server.post(MESSAGES, messages=messages, max_tokens=9, **fields)


def prompt_of(server, *messages, **fields):
    response = send(server, *messages, **fields)
    assert response.status_code == 200, response.text
    return server.last_prompt()


def test_the_samples_are_what_the_sdk_sends():
    for block in (*TEXTS, *HOSTED):
        BLOCK.validate_python(block)


@pytest.mark.parametrize(
    "history", [[user(TEXTS)], [*HI, assistant([USED]), user([answer(TEXTS)])]]
)
def test_documents_and_search_results_are_text(server, history):
    assert ignored(send(server, *history)) == set()
    assert words(server.last_prompt()) == [f"w{number}" for number in range(1, 10)]
    counted = server.post(f"{MESSAGES}/count_tokens", messages=history).json()
    assert counted["input_tokens"] == len(server.engine.jobs[-1].prompt.ids)


def test_a_document_keeps_its_images(start):
    server, url = start(seeing_tokenizer()), data_url(png())
    content = [text_block("See:"), {"type": "image", "source": {"type": "url", "url": url}}]
    sent = user([document({"type": "content", "content": content})])
    parts = [text_block("<document>\nSee:"), url_part(url), text_block("</document>")]
    counted = server.post(f"{MESSAGES}/count_tokens", messages=[sent]).json()
    assert (
        counted["input_tokens"] == server.post("/tokenize", messages=[user(parts)]).json()["count"]
    )


@pytest.mark.parametrize("template", ["qwen3", "gemma3", "mistral"])
def test_the_work_of_hosted_tools_never_blocks_a_conversation(start, template):
    is_jinja = template != "mistral"
    path = files.folder_for_template(files.trl_templates()[template]) if is_jinja else files.TEKKEN
    server = start(path)
    history = [*HI, assistant(HOSTED), user([{"type": "container_upload", "file_id": "w15"}])]
    assert ignored(send(server, *history)) == {
        "messages[].content[].content[].encrypted_content",
        "messages[].content[].content.content.source.data",
        *("fallback", "container_upload"),
    }
    assert words(server.last_prompt()) == words(json.dumps(history))
    paused = assistant([text_block("w0"), *HOSTED[:2]])
    assert words(prompt_of(server, *HI, paused)) == ["w0", "w1", "w2", "w3"]


@pytest.mark.parametrize("content", [None, "", "No such file.", [text_block("a"), text_block("b")]])
def test_only_a_failed_result_is_marked(server, content):
    def prompt(**state):
        return prompt_of(server, *HI, assistant([USED]), user([answer(content, **state)]))

    server.post(messages=[*HI, assistant("", call("pay", {})), result(content or "")], max_tokens=1)
    good = server.last_prompt()
    assert prompt() == prompt(is_error=False) == prompt(status="completed") == good
    mark = "[Error: the tool call failed]" + "\n" * bool(content)
    bad = good.replace("<tool_response>\n", f"<tool_response>\n{mark}")
    assert prompt(is_error=True) == prompt(status="failed") == bad


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PDF, "source: PDF"),
        ({"type": "url", "url": "http://localhost/a.pdf"}, "source: PDF"),
        ({"type": "file", "file_id": "f"}, "source.type: must be 'text' or 'content', not 'file'"),
    ],
)
def test_a_document_that_is_not_text_is_refused_by_name(server, source, cause):
    for block, path in [(document(source), ""), (answer([document(source)]), "content[0].")]:
        response = send(server, user([block]))
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(
            f"messages[0].content[0].{path}{cause}"
        )


def test_system_messages_change_the_tools(server):
    first, second, third = ({"name": f"w{number}", "input_schema": {}} for number in (1, 2, 3))
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": third}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "w1"}}
    changed = prompt_of(server, *HI, system(added, removed), tools=[first, second])
    assert changed == prompt_of(server, *HI, tools=[second, third])
    restored = system(removed | {"type": "tool_addition"})
    assert words(prompt_of(server, *HI, system(removed), restored, tools=[first])) == ["w1"]


def test_a_system_message_can_last_for_one_turn(server):
    history = [*HI, system(text_block("w1"), clear_at="next_user_message")]
    assert words(prompt_of(server, *history)) == ["w1"]
    assert words(prompt_of(server, *history, assistant("So."), *HI)) == []
    response = send(server, *HI, {"role": "system", "output_config": {"effort": "low"}})
    assert (response.status_code, ignored(response)) == (200, {"messages[].output_config"})
