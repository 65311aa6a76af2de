"""The Responses API's own shapes."""

import json
from itertools import groupby

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.apis import ARGUMENTS, CALLING, ask, ignored, text_block
from tests.support.server import RESPONSES, events

RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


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


def test_a_namespaces_description_is_not_multiplied(server):
    server.say("Yes.")
    inner = [{"type": "function", "name": name} for name in "abc"]
    tools = [{"type": "namespace", "name": "n", "description": "Shared.", "tools": inner}]
    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]}
    assert ask(server, RESPONSES, tools=tools, tool_choice=choice).status_code == 200
    assert server.last_prompt().count("Shared.") == 1
