"""Valid schemas that a template fails on, or writes in part."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompts.history.formats import FORMATS, HERMES_3, model_of, reference_ids, text_of
from tests.support.examples import tool, user
from tests.support.families import TOOLS
from tests.support.prompts import prompt_ids

ODD = [
    {"type": "integer", "enum": [1, 7], "default": 7},
    {"type": ["string", "null"]},
    {"type": ["integer", "array"], "items": {"type": "number"}, "default": None},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "title": "Port"},
    {"oneOf": [{"const": 1}, {"type": "object"}], "default": 1},
    {"type": "array"},
    {"type": "array", "items": True, "prefixItems": [{"type": "string"}]},
    {"type": "array", "items": {"type": ["string", "null"], "enum": ["a", None]}},
    {"type": "object", "additionalProperties": {"type": ["number", "null"]}},
    {"$ref": "#"},
    {},
    True,
]
KEYWORDS = ["description", "type", "properties", "required", "items", "nullable", "enum", "keys"]
schemas = st.recursive(
    st.sampled_from(ODD),
    lambda inner: st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=2).map(
        lambda properties: {"type": "object", "properties": properties}
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("name", [name for name in FORMATS if "training" not in name])
@settings(max_examples=settings().max_examples // 12)
@given(schemas, schemas, st.sampled_from(KEYWORDS))
def test_every_parameter_of_a_valid_schema_is_shown(name, first, second, keyword):
    if "tools" in model_of(name).missing:
        return
    odd = tool("tide", porta=first, portb=second)
    text = text_of(name, [user("Hi")], tools=[TOOLS[0], odd])
    assert all(word in text for word in ("porta", "portb", "metric"))
    named = tool("tide")
    parameter = {"type": "string", "description": "Of the quay."}
    named["function"]["parameters"]["properties"][keyword] = parameter
    assert "Of the quay." in text_of(name, [user("Hi")], tools=[named])


@pytest.mark.parametrize("name", FORMATS)
def test_ordinary_tools_are_written_as_the_library_writes_them(name):
    if "tools" not in model_of(name).missing and "command-r-plus" not in name:  # It fails on them.
        expected = reference_ids(name, [user("Hi")], TOOLS)
        assert prompt_ids(model_of(name), [user("Hi")], tools=TOOLS) == expected


def test_what_a_template_cannot_write_is_still_said():
    text = text_of("gptoss", [user("Hi")], tools=[TOOLS[0], tool("tide", days=ODD[0])])
    assert '// {"enum": [1, 7], "default": 7}\ndays: number' in text
    assert text_of("gptoss", [user("Hi")], tools=TOOLS[:1]).partition("}) => any")[0] in text


def test_a_nested_property_does_not_pass_for_a_parameter_that_is_left_out():
    odd = tool("tide", porta=True, portb={"type": "object", "properties": {"a": ODD[0]}})
    assert "porta" in text_of("meetkai-functionary-medium-v3.2", [user("Hi")], tools=[odd])


def test_a_list_of_types_reaches_a_template_that_looks_each_type_up():
    text = text_of(HERMES_3, [user("Hi")], tools=[tool("tide", port=ODD[1])])
    assert json.dumps({"type": "string", "description": json.dumps(ODD[1])}) in text
