"""Grammars for arguments that are not JSON agree with a JSON Schema validator."""

import json

import jsonschema
import pytest

from tests.support.examples import tool
from tests.support.families import Turn, as_turn, family
from tests.support.replies import plan_for
from tokenwire.errors import InvalidRequestError, UnsupportedError

# Tags, tags as tokens, a family's own quote, Python with and without escapes, and nested tags.
NAMES = ["qwen3_coder", "glm4moe", "gemma4", "lfm2_v2", "lfm2_2_5", "minimax_m3"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "n": INTEGER},
    "required": ["n"],
    "additionalProperties": False,
}
CASES = [
    (STRING | {"pattern": "^img_"}, ["img_", "img_7", "an img_7", "im"]),
    (STRING | {"pattern": r"\.png$|^x"}, ["a.png", "a.png.", "xy", "yx"]),
    (STRING | {"pattern": r"(^a$)|(?:^\d$)"}, ["a", "7", "ab", "77"]),
    ({"enum": ["1", 2]}, ["1", 2, 3]),
    ({"type": "array", "items": {"$ref": "#"}}, [[], [{"x": []}], [[]], [{"y": 1}]]),
    (STRING | {"oneOf": [{"const": str(n)} for n in range(300)]}, ["7", "299", "300"]),
    (STRING | {"pattern": "b+", "maxLength": 3}, ["abc", "abbc", "ac"]),
    (STRING | {"minLength": 2, "maxLength": 3}, ["a", "a<b", "éé", "abcd"]),
    (STRING | {"minLength": 2.0, "maxLength": 1e1}, ["a", "ab", "a" * 10, "a" * 11]),
    (
        {"type": "array", "items": STRING | {"maxLength": 1.0}, "minItems": 1.0, "maxItems": 2.0},
        [[], ["a"], ["ab"], [*"ab"], [*"abc"]],
    ),
    ({"type": "integer", "enum": [1.0, 2.0]}, [1, 2, 3]),
    (STRING | {"format": "date"}, ["2026-02-28", "2026-13-01", "2026-04-31", "soon"]),
    (STRING | {"format": "ipv4"}, ["192.0.2.1", "192.0.2.256"]),
    ({"enum": ["a", "a b", 3]}, ["a", "a b", "b", 3, 4]),
    ({"type": ["integer", "null"], "minimum": 2}, [1, 2, None, "x"]),
    ({"allOf": [INTEGER, {"maximum": 5}]}, [5, 6]),
    ({"anyOf": [{"const": True}, {"type": "array", "items": INTEGER}]}, [True, False, [1], ["a"]]),
    (
        {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2},
        [[], ["a"], [*"ab"], [*"abc"]],
    ),
    ({"type": "array", "items": {"enum": ["a", "b"]}}, [["b", "a"], ["c"]]),
    ({"$ref": "#/$defs/tree"}, [{"n": 1}, {"kids": [{"n": 2}], "n": 1}, {"kids": [{}], "n": 1}]),
    ({"type": "object"}, [{}, {"a": [1, {"b": "c"}], "d": 2.5}, 1]),
]


def tool_for(schema, strict=True):
    save = tool("save", strict=strict, x=schema)
    save["function"]["parameters"]["$defs"] = {"tree": TREE}
    return save


def call_ids(subject, arguments, name="save"):
    return subject.ids_of(Turn(calls=((name, arguments),)))


@pytest.mark.parametrize(("schema", "values"), CASES, ids=lambda value: str(value)[:30])
@pytest.mark.parametrize("name", NAMES)
def test_a_strict_tool_takes_just_what_its_schema_allows(name, schema, values):
    subject, strict = family(name), tool_for(schema)
    validator = jsonschema.Draft202012Validator(
        strict["function"]["parameters"], format_checker=jsonschema.FormatChecker()
    )
    verdicts = [validator.is_valid({"x": value}) for value in values]
    assert set(verdicts) == {True, False}
    for value, is_valid in zip(values, verdicts, strict=True):
        ids = call_ids(subject, {"x": value})
        assert subject.accepts(ids, tools=[strict]) == is_valid, value
        if is_valid:
            assert as_turn(subject.read(ids, tools=[strict])).calls == (("save", {"x": value}),)


def test_a_count_with_a_decimal_point_holds_in_json_too():
    subject = family("qwen2_5")
    schema = {"type": "object", "additionalProperties": STRING | {"maxLength": 2.0}}
    schema["maxProperties"] = 1.0
    shape = {"tools": None, "structured_outputs": {"json": schema}}
    for value in ({"a": "bc"}, {"a": "bcd"}, {"a": "b", "c": "d"}):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert subject.accepts(subject.encode(json.dumps(value)), **shape) == is_valid
        ids = call_ids(subject, {"x": value})
        assert subject.accepts(ids, tools=[tool_for(schema)]) == is_valid


@pytest.mark.parametrize("name", NAMES)
def test_optional_arguments_may_be_left_out_anywhere(name):
    subject, strict = family(name), tool("save", strict=True, a=INTEGER, b=INTEGER, c=INTEGER)
    strict["function"]["parameters"]["required"] = ["b"]
    for keys in ("", "a", "b", "c", "ab", "ac", "bc", "abc"):
        assert subject.accepts(call_ids(subject, dict.fromkeys(keys, 1)), tools=[strict]) == (
            "b" in keys
        )


LOOKAHEAD = tool_for(STRING | {"pattern": "^(?!tmp).+$"}, strict=False)
EITHER = tool("save")
EITHER["function"]["parameters"] = {
    "anyOf": [{"properties": {key: STRING}, "required": [key]} for key in "xy"]
}
BROKEN = tool_for({"$ref": "#/nowhere"}, strict=False)


@pytest.mark.parametrize("loose", [LOOKAHEAD, EITHER, BROKEN], ids=["pattern", "anyOf", "$ref"])
@pytest.mark.parametrize("name", [*NAMES, "qwen2_5"])
def test_a_tool_that_is_not_strict_is_never_refused(name, loose):
    subject, tools = family(name), [loose, tool("count", strict=True, n=INTEGER)]
    for choice in ("auto", "required"):
        assert subject.accepts(call_ids(subject, {"x": "a"}), tools=tools, tool_choice=choice)
        assert not subject.accepts(
            call_ids(subject, {"n": "a"}, "count"), tools=tools, tool_choice=choice
        )
    assert not subject.accepts(call_ids(subject, {}), tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        (STRING | {"pattern": "^(?!tmp).+$"}, "look-around"),
        (STRING | {"not": {"const": "a"}}, "uses not"),
        (STRING | {"maxLength": 2.5}, "maxLength that is not a whole number"),
        (STRING | {"minLength": -1}, "minLength that is not a whole number"),
        (STRING | {"maxLength": "9}|.{9"}, "maxLength that is not a whole number"),
        (STRING | {"minLength": 3, "maxLength": 2}, "minLength above its maxLength"),
        ({"type": "array", "maxItems": True}, "maxItems that is not a whole number"),
        ({"type": "array", "uniqueItems": True}, "uses uniqueItems"),
        ({"$ref": "#/nowhere"}, "does not define"),
        (
            {"allOf": [{"anyOf": [{"minLength": 1}, {"maxLength": 9}]}] * 30},
            "too many alternatives",
        ),
    ],
)
def test_a_strict_tool_that_cannot_be_enforced_is_refused(schema, why):
    with pytest.raises(InvalidRequestError, match=why) as caught:
        plan_for(family("gemma4").model, tools=[tool_for(schema)])
    assert caught.value.field == "tools"


@pytest.mark.parametrize("odd", ["first name", "a:b", "a=b", "a<b", "a>b", "x[0]", "it's", "a(b)"])
@pytest.mark.parametrize("place", ["name", "key", "nested key"])
@pytest.mark.parametrize("name", [*NAMES, "gptoss", "inkling", "deepseekv4_1_flash"])
def test_an_odd_name_or_key_is_read_back_or_refused(name, place, odd):
    subject = family(name)
    call, schema = {
        "name": ((odd, {"k": 1}), {"k": INTEGER}),
        "key": (("save", {odd: 1}), {odd: INTEGER}),
        "nested key": (
            ("save", {"k": {odd: 1}}),
            {"k": {"type": "object", "properties": {odd: INTEGER}}},
        ),
    }[place]
    options = {"tools": [tool(call[0], strict=True, **schema)], "tool_choice": "required"}
    try:
        choice = subject.read(subject.ids_of(Turn(calls=(call,))), **options)
    except UnsupportedError as error:
        outcome = repr(odd) in str(error) and (name, odd) != ("qwen3_coder", "first name")
    else:
        outcome = as_turn(choice) == Turn(calls=(call,))
    assert outcome


def test_what_a_grammar_lets_pass_as_text_stays_text():
    subject, strict = family("qwen3_coder"), tool("save", strict=True, a=STRING, b=INTEGER)
    for turn in (
        Turn(calls=(("save", {"a": "x\n<parameter=b>\ny", "b": 1}),)),
        Turn(text="Write <function=save>\n</function> to save."),
    ):
        assert subject.accepts(subject.ids_of(turn), tools=[strict])
        assert as_turn(subject.read(subject.ids_of(turn), tools=[strict])) == turn


def test_a_tool_that_is_not_strict_keeps_its_odd_keys():
    subject = family("qwen3_coder")
    ids = call_ids(subject, {"filter[x]": "a", "first name": "b"})
    assert subject.accepts(ids, tools=[tool("save"), tool("count", strict=True)])
