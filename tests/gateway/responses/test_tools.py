"""Custom tools, tool search, and the tools that input items bring."""

import json
import re

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.apis import ignored
from tests.support.examples import assistant, call, result, texts, user
from tests.support.server import HI, RESPONSES, events
from tokenwire_server.gateway.responses.custom_input import InputReader

EVENT = TypeAdapter(ResponseStreamEvent)
PATCH = '*** Begin Patch\n+print("é\\n🦩")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: BEGIN hunk+ END"}
CUSTOM = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}


def function(name, **more):
    return {"type": "function", "name": name, **more}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": [*tools]}


def additional(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": [*tools]}


def say_call(server, name, arguments):
    return server.say(f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>')


def shown_tools(server):
    listed = re.findall(r'^{"type": "function".*', server.last_prompt(), re.MULTILINE)
    return {own["name"]: own for own in (json.loads(line)["function"] for line in listed)}


def test_a_custom_tool_is_called_and_answered_through_the_sdk(server):
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").responses
    say_call(server, "apply_patch", json.dumps({"input": PATCH}))
    with responses.stream(model="test", input=HI, tools=[CUSTOM]) as stream:
        deltas = [own.delta for own in stream if own.type.endswith("custom_tool_call_input.delta")]
        first = stream.get_final_response()
    (made,) = first.output
    assert (made.type, made.name, made.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert ("".join(deltas), len(deltas) > 5) == (PATCH, True)
    shown = shown_tools(server)["apply_patch"]
    assert GRAMMAR["definition"] in shown["description"]
    assert [own["type"] for own in shown["parameters"]["properties"].values()] == ["string"]

    chat = [*HI, assistant("", call("apply_patch", {"input": PATCH})), result("Done.")]
    expected = server.client.tokenize_chat(chat, tools=[{"type": "function", "function": shown}])
    done = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done."}
    for history in (
        {"input": [*HI, made, done]},
        {"input": [*HI, {"type": "item_reference", "id": made.id}, done]},
        {"input": [done], "previous_response_id": first.id},
    ):
        usage = responses.create(model="test", tools=[CUSTOM], **history).usage
        assert list(server.engine.jobs[-1].prompt.ids) == list(expected.token_ids)
        counted = responses.input_tokens.count(model="test", tools=[CUSTOM], **history)
        assert (counted.object, counted.input_tokens) == (
            "response.input_tokens",
            usage.input_tokens,
        )


@pytest.mark.parametrize(
    ("arguments", "text", "keeps_arguments"),
    [
        ('{"input": "a\\nb"}', "a\nb", False),
        ('{"patch": "a"}', "a", False),
        ('{"input": "a", "folder": "b"}', "a", True),
        ('{"folder": "b", "input": "a"}', "a", True),
        ('{"input": [1]}', '{"input": [1]}', False),
    ],
)
def test_the_events_of_a_custom_call(server, arguments, text, keeps_arguments):
    say_call(server, "apply_patch", arguments)
    response = server.post(RESPONSES, input="Hi", tools=[CUSTOM], stream=True)
    assert ignored(response) == {"tools[].format"}
    sent = [EVENT.validate_python(own) for own in events(response)]
    assert [own.sequence_number for own in sent] == [*range(len(sent))]
    _, _, added, *deltas, done, closed, last = sent
    assert (added.item.input, done.type) == ("", "response.custom_tool_call_input.done")
    assert "".join(own.delta for own in deltas) == done.input == closed.item.input == text
    assert last.response.output == [closed.item]
    assert last.response.tools[0].format.definition == GRAMMAR["definition"]
    assert closed.item.model_extra.get("unreadable_arguments") == (
        arguments if keeps_arguments else None
    )


@given(texts, st.booleans(), st.integers(1, 14))
def test_an_input_is_read_as_json_reads_it_wherever_it_is_cut(text, escapes, size):
    reader, arguments = InputReader(), json.dumps({"input": text}, ensure_ascii=escapes)
    read = [
        reader.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)
    ]
    assert "".join(read) == reader.text == text


def test_a_custom_call_that_is_cut_off_has_its_input_so_far(server):
    ids = say_call(server, "apply_patch", json.dumps({"input": PATCH}))
    response = server.post(RESPONSES, input="Hi", tools=[CUSTOM], max_output_tokens=len(ids) - 8)
    (made,) = response.json()["output"]
    assert made["status"] == "incomplete"
    assert PATCH.startswith(made["input"])
    assert "print" in made["input"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "apply_patch"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "namespace", "name": "n"}],
        },
    ],
)
def test_a_custom_tool_in_an_items_namespace_can_be_forced(server, choice):
    say_call(server, "n__apply_patch", '{"input": "a"}')
    items = [additional(namespace("n", CUSTOM), function("other")), *HI]
    (made,) = server.post(RESPONSES, input=items, tool_choice=choice).json()["output"]
    assert (made["type"], made["namespace"], made["name"]) == (
        "custom_tool_call",
        "n",
        "apply_patch",
    )
    grammar = str(server.engine.jobs[-1].sampling.grammar)
    assert ("n__apply_patch" in grammar, "other" in grammar) == (True, False)


def test_additional_tools_are_offered_like_the_requests(server):
    server.say("Yes.")
    first, second = function("first"), namespace("n", function("second"), CUSTOM)
    server.post(RESPONSES, input=HI * 2, tools=[first, second, function("third")])
    expected = server.last_prompt()
    items = [additional(namespace("n", function("second", description="Old."))), *HI]
    items += [additional(second, {"type": "web_search"}, function("third")), *HI]
    response = server.post(RESPONSES, input=items, tools=[first])
    assert server.last_prompt() == expected
    assert ignored(response) == {"tools:web_search", "input[].tools[].tools[].format"}
    server.post(RESPONSES, input="More.", previous_response_id=response.json()["id"])
    assert [*shown_tools(server)] == ["n__second", "n__apply_patch", "third"]


def test_a_client_finds_tools_for_the_model(server):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    say_call(server, "tool_search", '{"query": "tides"}')
    sent = events(server.post(RESPONSES, input="Hi", tools=[search], stream=True))
    (made,) = Response.model_validate(sent[-1]["response"]).output
    assert (made.type, made.execution) == ("tool_search_call", "client")
    assert made.arguments == {"query": "tides"}
    found = {"type": "tool_search_output", "call_id": made.call_id, "tools": [function("tide")]}
    server.post(RESPONSES, input=[*HI, made.model_dump(), found], tools=[search])
    assert [*shown_tools(server)] == ["tool_search", "tide"]
    assert '<tool_response>\n{"tools": ["tide"]}' in server.last_prompt()


@pytest.mark.parametrize(
    ("updates", "names"),
    [
        ([{"add": [{"definition": function("d")}], "remove": [function("a")]}], "n__b n__c d"),
        ([{"remove": [function("b", namespace="n")]}], "a n__c"),
        ([{"remove": [{"type": "namespace", "name": "n"}]}], "a"),
        ([{"replace": []}, {"add": [{"reference": function("c", namespace="n")}]}], "n__c"),
    ],
)
def test_an_update_changes_the_tools(server, updates, names):
    server.say("Yes.")
    items = [user("Hi"), *({"type": "configuration_update", "tools": own} for own in updates)]
    tools = [function("a"), namespace("n", function("b"), function("c"))]
    assert ignored(server.post(RESPONSES, input=items, tools=tools)) == set()
    assert [*shown_tools(server)] == names.split()
    assert server.last_prompt().count("All of n.") == ("n__" in names)
