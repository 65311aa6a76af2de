"""Writes past calls in a model's syntax, for a chat format that cannot write them itself."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenwire_server.chat.conversation import Call
from tokenwire_server.formats import schemas
from tokenwire_server.formats.common import JSON_ARRAY
from tokenwire_server.formats.syntax import (
    ARGUMENTS,
    ID,
    KEY,
    NAME,
    NUMBER,
    ArgumentList,
    Calls,
    Delimiters,
    NestedTags,
    Record,
    Syntax,
)


def write_calls(syntax: Syntax, calls: Sequence[Call]) -> str:
    """A model copies its own past calls, so they must be as the reader reads them.

    Without a syntax, they are the JSON array in which the model is forced to call.
    """
    form = next((form for form in syntax.calls if form.in_grammar), JSON_ARRAY)
    written = [_call(form, call, number) for number, call in enumerate(calls)]
    if form.separator is None:
        return "\n".join(f"{form.opener}{call}{form.closer}" for call in written)
    return f"{form.opener}{form.separator.join(written)}{form.closer}"


def write_json_array(calls: Sequence[Call]) -> str:
    return write_calls(Syntax(), calls)


def _call(form: Calls, call: Call, number: int) -> str:
    def filled(pattern: str, name: str = call.name) -> str:
        return pattern.replace(NUMBER, str(number)).replace(ID, call.id).replace(NAME, name)

    body = _json(call.arguments)
    if isinstance(form.body, Record):
        before, _, after = form.body.pattern.partition(ARGUMENTS)
        name = _json(call.name)[1:-1]
        body = f"{filled(before, name)}{body}{filled(after, name)}"
    elif isinstance(form.body, ArgumentList):
        arguments = (_argument(form.body, *item) for item in call.arguments.items())
        body = form.body.separator.join(arguments)
    elif isinstance(form.body, NestedTags):
        body = _members(form.body, form.body.argument, call.arguments)
    return f"{filled(form.head)}{body}{filled(form.tail)}"


def _argument(body: ArgumentList, key: str, value: Any) -> str:
    kind = schemas.type_of(value)
    spelling = next((each for each in body.spellings if kind in each.types), body.spellings[0])
    text = _json(value)
    if isinstance(value, str):
        text = text[1:-1] if body.escapes else value
    return f"{spelling.before.replace(KEY, key)}{text}{spelling.after.replace(KEY, key)}"


def _members(body: NestedTags, tags: Delimiters, values: Mapping[str, Any]) -> str:
    return "".join(
        f"{tags.opener.replace(KEY, key)}{_nested(body, value)}{tags.closer.replace(KEY, key)}"
        for key, value in values.items()
        if value is not None or not body.omits_null
    )


def _nested(body: NestedTags, value: Any) -> str:
    if isinstance(value, dict):
        return _members(body, body.member, value)
    if isinstance(value, list):
        return "".join(body.item.opener + _nested(body, item) + body.item.closer for item in value)
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
