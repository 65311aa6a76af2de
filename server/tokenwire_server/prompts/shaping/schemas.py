"""Gives a template each tool in a form that it can write whole.

A template that prints a schema piece by piece may fail on a valid one, or skip a parameter because
of its name. Only the prompt gets the simpler form: grammars and parsers keep the caller's schema.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
from cachetools import LRUCache

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Function
from tokenwire_server.chat.probes import PROBE_TOOL, SampleRenderer, probe_question

_SUFFIX = "probe"
_KEPT = ("type", "description", "properties", "required", "items", "enum")
_ODD_PARAMETERS = {
    "description": {"type": ["string", "null"]},
    "level": {"type": "integer", "enum": [1, None], "default": 1},
    "nested": {"type": "array", "items": {"properties": {"type": {"anyOf": [{"$ref": "#"}]}}}},
    "anything": True,
}

Form = Callable[[Function], Function]


class ToolFitter:
    def __init__(self, write: SampleRenderer[str]) -> None:
        self._write = write
        self._forms: LRUCache[bytes, Form] = LRUCache(4096)
        self._lock = threading.Lock()

    def fit(self, tools: Sequence[Function], cache_salt: str) -> Sequence[Function]:
        if not tools or not self._needs_checks:
            return tools
        return [self._form(tool, n, cache_salt)(tool) for n, tool in enumerate(tools)]

    @cached_property
    def _needs_checks(self) -> bool:
        """False if the template prints schemas as JSON, or shows no parameters at all."""
        schema = {"type": "object", "properties": _ODD_PARAMETERS}
        odd = self._text(replace(PROBE_TOOL, parameters=schema))
        prints_json = "".join(json.dumps(schema).split()) in "".join(odd.split())
        return not prints_json and self._shows(PROBE_TOOL)

    def _form(self, tool: Function, index: int, cache_salt: str) -> Form:
        key = hashlib.sha256(msgspec.msgpack.encode([cache_salt, repr(tool)])).digest()
        with self._lock:
            form = self._forms.get(key)
        if form is None:
            forms = (_as_given, _simplified, _described, _without_parameters)
            if (form := next((f for f in forms if self._shows(f(tool))), None)) is None:
                raise UnsupportedError(
                    "the model's chat template cannot write this tool", field=f"tools[{index}]"
                )
            with self._lock:
                self._forms[key] = form
        return form

    def _shows(self, tool: Function) -> bool:
        """Whether the template writes each parameter, and skips none of theirs for its name."""
        if not (text := self._text(tool)):
            return False
        schema = tool.parameters or {}
        # Keys may be sorted or escaped, so only the lengths and the suffixes are compared.
        for is_deep in (False, True) if schema else ():
            renamed = self._text(replace(tool, parameters=_renamed(schema, is_deep)))
            suffixes = renamed.count(_SUFFIX) - text.count(_SUFFIX)
            is_longer = len(renamed) - suffixes * len(_SUFFIX) > len(text)
            if is_longer or suffixes < len(_properties(schema)):
                return False
        return True

    def _text(self, tool: Function) -> str:
        return self._write(probe_question(tool))


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _renamed(schema: Any, is_deep: bool = True) -> Any:
    """The schema with a suffix on the name of each property, so that none is a keyword."""
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    if properties := _properties(schema):
        changed["properties"] = {
            key + _SUFFIX: _renamed(value) if is_deep else value
            for key, value in properties.items()
        }
    if isinstance(required := schema.get("required"), list):
        changed["required"] = [f"{name}{_SUFFIX}" for name in required]
    if "items" in schema:
        changed["items"] = _renamed(schema["items"])
    return changed


def _as_given(tool: Function) -> Function:
    return tool


def _simplified(tool: Function) -> Function:
    """Only the commonest keywords stay. The others go into the descriptions, as JSON."""
    schema = _simple({"type": "object", **(tool.parameters or {})})
    description = " ".join(filter(None, [tool.description, schema.pop("description")]))
    return replace(tool, description=description, parameters=schema)


def _simple(schema: Any) -> dict[str, Any]:
    given = schema if isinstance(schema, dict) else {}
    simple: dict[str, Any] = {"type": _main_type(given)}
    if simple["type"] == "object":
        simple["properties"] = {key: _simple(value) for key, value in _properties(given).items()}
        required = given.get("required")
        simple["required"] = required if isinstance(required, list) else []
    elif simple["type"] == "array":
        simple["items"] = _simple(given.get("items"))
    if isinstance(enum := given.get("enum"), list) and all(isinstance(v, str) for v in enum):
        simple["enum"] = enum
    description = given.get("description")
    simple["description"] = description if isinstance(description, str) else ""
    rest = {
        key: value
        for key, value in given.items()
        if key not in simple or (key in ("type", "items") and not _is_kept(value, simple[key]))
    }
    if rest:
        simple["description"] = f"{simple['description']} {_json(rest)}".lstrip()
    return simple


def _is_kept(given: Any, simple: Any) -> bool:
    return isinstance(given, dict) or given == simple


def _main_type(schema: dict[str, Any]) -> str:
    """The first type that the schema names, other than null."""
    named = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf")
    types = named if isinstance(named, list) else [named]
    if isinstance(options, list):
        types = [*types, *(option.get("type") for option in options if isinstance(option, dict))]
    fallback = "object" if {"properties", "$ref"} & schema.keys() else "string"
    return next((kind for kind in types if isinstance(kind, str) and kind != "null"), fallback)


def _described(tool: Function) -> Function:
    """The whole schema goes into the description, and only the safe parameters stay beside it."""
    simple = _simple({"type": "object", **(tool.parameters or {})})
    safe = {
        name: {"type": value["type"], "description": value["description"]}
        for name, value in _properties(simple).items()
        if name not in (*_KEPT, "nullable") and value["type"] not in ("object", "array")
    }
    required = [name for name in simple.get("required", ()) if name in list(safe)]
    parameters = {"type": "object", "properties": safe, "required": required}
    return replace(_without_parameters(tool), parameters=parameters)


def _without_parameters(tool: Function) -> Function:
    description = f"{tool.description or ''} Its parameters: {_json(tool.parameters)}".lstrip()
    return replace(tool, description=description, parameters={"type": "object", "properties": {}})


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
