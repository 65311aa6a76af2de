"""A syntax in a few lines, for people to read."""

import json
from collections.abc import Iterator

from tokenwire_server.formats.syntax import (
    ARGUMENTS,
    ArgumentList,
    Calls,
    Delimiters,
    KeyOrder,
    NestedTags,
    Notation,
    Record,
    Syntax,
)


def describe(syntax: Syntax) -> str:
    blocks = {"thought": syntax.thought, "answer": syntax.answer, "preamble": syntax.preamble}
    lines = [f"{name}: {_around(block, 'text')}" for name, block in blocks.items() if block]
    for calls in [variant for variant in syntax.calls if variant.in_grammar][:1]:
        lines += _calls(calls)
    return "\n".join(lines)


def _calls(calls: Calls) -> Iterator[str]:
    body = calls.body
    inside = body.pattern if isinstance(body, Record) else ARGUMENTS
    if calls.opener.strip() or calls.closer.strip():
        yield f"calls: {_around(Delimiters(calls.opener, calls.closer), 'calls')}"
    yield f"call: {_shown(calls.head + inside + calls.tail)}"
    if calls.separator is None:
        yield "one call in a turn"
    elif calls.separator:
        yield f"between calls: {_quoted(calls.separator)}"
    if isinstance(body, ArgumentList):
        for spelling in body.spellings:
            types = ", ".join(spelling.types) if len(spelling.types) < 6 else "other"
            label = "argument" if len(body.spellings) == 1 else f"{types} argument"
            yield f"{label}: {_around(Delimiters(spelling.before, spelling.after), 'value')}"
        if body.separator:
            yield f"between arguments: {_quoted(body.separator)}"
    if isinstance(body, NestedTags):
        yield f"argument: {_around(body.argument, 'value')}"
        yield f"member of an object: {_around(body.member, 'value')}"
        yield f"item of an array: {_around(body.item, 'value')}"
        yield f"values: as plain text{', null left out' * body.omits_null}"
        return
    yield f"values: {_notation(calls.notation)}"


def _notation(notation: Notation) -> str:
    quotes = {'"': "JSON", "'": "Python's"}.get(notation.quote, f"strings in {notation.quote}")
    traits = {
        "bare keys": notation.bare_keys,
        "no spaces": notation.compact,
        f"keys {notation.key_order.value}": notation.key_order is not KeyOrder.GIVEN,
    }
    return ", ".join([quotes, *filter(traits.get, traits)])


def _around(block: Delimiters, hole: str) -> str:
    return _shown(f"{block.opener}‹{hole}›{block.closer}")


def _shown(pattern: str) -> str:
    return pattern.replace("\n", "\\n")


def _quoted(pattern: str) -> str:
    return json.dumps(pattern, ensure_ascii=False)
