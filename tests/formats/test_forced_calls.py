"""Whatever a grammar lets a model write is read as a call whose arguments fit the tool's schema."""

import json
import random
import re
from functools import cache

import jsonschema
import pytest

from tests.support import stand_ins
from tests.support.examples import tool
from tests.support.families import SYNTAXES, Family, Turn, as_turn, family, template_of
from tokenwire_server.formats.syntax import KEY, NestedTags

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def closed(**properties):
    return tool("", **properties)["function"]["parameters"] | {"additionalProperties": False}


def few(items):
    return {"type": "array", "items": items, "maxItems": 2}


SCHEMAS = [
    STRING,
    {"type": ["string", "integer"]},
    {"type": ["string", "null"]},
    {"type": ["number", "boolean", "null"]},
    {"enum": ["a, b", "c)", 7]},
    few(STRING),
    few(few(INTEGER)),
    few(closed(item=STRING, x={"type": ["integer", "null"]})),
    {"anyOf": [STRING, few(INTEGER), closed(x=STRING)]},
]
WITH_ANY_KEYS = [{"type": "object", "additionalProperties": INTEGER}, {}]
STAND_INS = {
    "unquoted": lambda: stand_ins.UNQUOTED,
    "xml": lambda: stand_ins.XML,
    "xml on lines": lambda: stand_ins.XML_ON_LINES,
    "marked by a text": lambda: template_of("minimax_m3").replace("]minimax[", "]tag["),
}


@cache
def subject_of(name):
    return Family(STAND_INS[name]()) if name in STAND_INS else family(name)


def is_in_json_string(tokenizer, ids):
    """Where JSON stands between tags, a string that spells the closing tag is taken for it."""
    text = b"".join(map(tokenizer.pieces.__getitem__, ids))
    return re.search(rb'>[\[{](?:[^"<]|"(?:[^"\\]|\\.)*")*"(?:[^"\\]|\\.)*\\?\Z', text)


def sampled(subject, chooser, **options):
    """The ids of a model that likes markup and punctuation, or None if it does not end."""
    tokenizer, matcher = subject.model.tokenizer, subject.matcher(**options)
    patterns = list(subject.model.format.syntax.patterns())
    single = {tokenizer.pieces[token_id]: token_id for token_id in range(256)}
    liked = [single[bytes([byte])] for byte in b"\"'\\,:=()[]{}</> \n1ax"]
    liked += [*subject.model.format.markers.by_id, *subject.model.eos_ids] * 3
    ids, begun = [], []
    while len(ids) < 400:
        allowed = matcher.compute_logit_bias()
        if not (begun and allowed[begun[0]]):
            begun = []
            if chooser.random() < 0.4 and not is_in_json_string(tokenizer, ids):
                text = chooser.choice(patterns).replace(KEY, chooser.choice("xy"))
                begun = subject.encode(text)[:-1]
        if begun and allowed[begun[0]]:
            ids.append(begun.pop(0))
        else:
            choices = [token_id for token_id in liked if allowed[token_id]]
            if not choices or chooser.random() < 0.2:
                choices += [token_id for token_id in range(94) if allowed[token_id]]
            ids.append(chooser.choice(choices or [n for n, ok in enumerate(allowed) if ok]))
        if ids[-1] in subject.model.eos_ids:
            return ids
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    return None


@pytest.mark.parametrize("name", [*STAND_INS, *SYNTAXES])
def test_a_forced_call_fits_its_schema(name):
    subject, chooser, finished = subject_of(name), random.Random(0), 0
    body = subject.model.format.syntax.calls[0].body
    # No grammar can make a closing tag repeat a key that the model chose.
    repeats_keys = isinstance(body, NestedTags) and KEY in body.member.closer
    for schema in SCHEMAS + WITH_ANY_KEYS * (not repeats_keys):
        save = tool("save", strict=True, x=schema, y=schema)
        options = {"tools": [save], "tool_choice": "required"}
        for _ in range(3):
            if not (ids := sampled(subject, chooser, **options)):
                continue
            finished += 1
            written = b"".join(map(subject.model.tokenizer.pieces.__getitem__, ids))
            message = subject.read(ids, **options).message
            assert message.tool_calls, written
            assert not message.content, written
            for call in message.tool_calls:
                jsonschema.validate(json.loads(call.arguments), save["function"]["parameters"])
    assert finished > len(SCHEMAS)


def test_an_enforced_value_without_quotes_ends_where_its_call_does():
    subject, tools = subject_of("unquoted"), [tool("f", x={"type": ["string", "integer"]})]
    choice = subject.read(subject.encode("[f(x=5)]"), tools=tools, tool_choice="required")
    assert as_turn(choice) == Turn(calls=(("f", {"x": 5}),))
