"""Resolves a tool's JSON schema, for the formats whose arguments are not JSON."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.syntax import JSON_TYPES

Schema = dict[str, Any]
# References can form cycles, and multiply alternatives without bound.
_MAX_DEPTH, _MAX_STEPS = 64, 4000
_PYTHON_TYPES = dict(zip((str, int, float, bool, type(None), list, dict), JSON_TYPES, strict=True))
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_COUNTS = frozenset(
    end + kind for end in ("min", "max") for kind in ("Length", "Items", "Properties", "Contains")
)
_ANNOTATIONS = ("title", "description", "default", "examples")


class InexpressibleError(Exception):
    """A schema asks for something that cannot be followed in this format. Says what."""


def arguments_schema(tool: Function) -> Schema:
    """As in OpenAI's API, arguments are an object with only the properties that are listed."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def type_of(value: Any) -> str:
    return _PYTHON_TYPES[type(value)]


def narrowest_type_of(value: Any) -> str:
    """In JSON Schema, 10.0 is an integer."""
    return "integer" if isinstance(value, float) and value.is_integer() else type_of(value)


def count(schema: Mapping[str, Any], keyword: str) -> int | None:
    """The value of a keyword such as `maxLength`, or None without it."""
    if (value := schema.get(keyword)) is None:
        return None
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    if narrowest_type_of(value) != "integer" or value < 0:
        raise InexpressibleError(f"has a {keyword} that is not a whole number of 0 or more")
    return int(value)


def with_whole_counts(schema: Any) -> Any:
    """The schema with 10 wherever it counts to 10.0, as what came through a proto Struct does."""
    if isinstance(schema, list):
        return list(map(with_whole_counts, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: int(value)
        if key in _COUNTS and isinstance(value, float) and value.is_integer()
        else with_whole_counts(value)
        for key, value in schema.items()
    }


def properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(schema: Mapping[str, Any]) -> list[str]:
    keys = schema.get("required")
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


def listed_values(branch: Schema) -> list[Any] | None:
    """The values of the branch's type that `const` or `enum` allows, or None without either."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    allowed = _with_subtypes([branch["type"]])
    return [value for value in values if narrowest_type_of(value) in allowed]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a schema, each of one type, with references and `allOf` merged in."""
    return _Resolver(root).branches(schema)


def possible_branches(schema: Any, root: Schema) -> list[Schema]:
    """The same, but a schema that cannot be followed allows anything."""
    with suppress(InexpressibleError):
        if found := branches(schema, root):
            return found
    return branches(True, root)


def types_in(some: Iterable[Schema]) -> set[str]:
    return set(_with_subtypes([branch["type"] for branch in some]))


def required_nullables(branch: Schema, root: Schema) -> list[str]:
    """The keys that an object must have, and for which its schema names null as a value."""

    def is_nullable(schema: Any) -> bool:
        types = types_in(possible_branches(schema, root))
        return "null" in types and len(types) < len(JSON_TYPES)

    return [key for key in required(branch) if is_nullable(properties(branch).get(key))]


def argument_types(root: Schema, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for an argument. All, if it does not say."""
    if types := [branch["type"] for branch in _argument_branches(root, key)]:
        return set(_with_subtypes(types))
    stated = properties(root).get(key)
    return set(_types(stated) if isinstance(stated, dict) else ()) or set(JSON_TYPES)


def argument_choices(root: Schema, key: str) -> list[Any]:
    """The values that `const` and `enum` list for an argument."""
    return [
        item for branch in _argument_branches(root, key) for item in listed_values(branch) or ()
    ]


def _argument_branches(root: Schema, key: str) -> list[Schema]:
    with suppress(InexpressibleError):
        resolver = _Resolver(root)
        listed = (properties(whole) for whole in resolver.expand(root))
        found = (members[key] for members in listed if key in members)
        return [branch for schema in found for branch in resolver.branches(schema)]
    return []


def argument_keys(root: Schema) -> set[str]:
    with suppress(InexpressibleError):
        return {key for whole in _Resolver(root).expand(root) for key in properties(whole)}
    return set()


def types_only(root: Schema) -> Schema:
    """A looser schema, with only the names and types of the arguments, and which are required."""
    if not (keys := list(properties(root)) or sorted(argument_keys(root))):
        return {"type": "object"}
    listed = {key: {"type": sorted(argument_types(root, key))} for key in keys}
    return {"properties": listed, "required": [key for key in required(root) if key in listed]}


def _types(schema: Schema) -> list[str]:
    stated = schema.get("type", list(JSON_TYPES))
    names = stated if isinstance(stated, list) else [stated]
    if names and not any(name in JSON_TYPES for name in names):  # Such as "int" or "dict".
        return list(JSON_TYPES)
    return _with_subtypes([*names, "null"] if schema.get("nullable") is True else names)


def _with_subtypes(names: list[Any]) -> list[str]:
    return [t for t in JSON_TYPES if t in names or (t == "integer" and "number" in names)]


class _Resolver:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def branches(self, schema: Any) -> list[Schema]:
        typed = [
            {**branch, "type": name}
            for branch in self.expand(schema)
            for name in _types(branch)
            if name != "integer" or "number" not in _types(branch)
        ]
        return [branch for branch in typed if listed_values(branch) != []]

    def expand(self, schema: Any, depth: int = 0) -> list[Schema]:
        self._step(depth)
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        factors = []
        if isinstance(reference := schema.get("$ref"), str):
            factors.append(self.expand(self._follow(reference), depth + 1))
        for keyword in _COMBINING[1:]:
            if isinstance(parts := schema.get(keyword), list):
                expanded = [self.expand(part, depth + 1) for part in parts]
                either = [branch for part in expanded for branch in part]
                factors += expanded if keyword == "allOf" else [either]
        merged = [{key: value for key, value in schema.items() if key not in _COMBINING}]
        for factor in factors:
            merged = [self._merge(first, second) for first in merged for second in factor]
        return merged

    def _step(self, depth: int = 0) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            raise InexpressibleError("has too many alternatives or references")

    def _follow(self, reference: str) -> Any:
        place, *path = reference.split("/")
        target: Any = self._root if place == "#" else None
        for key in path:
            key = key.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise InexpressibleError(f"refers to {reference[:80]!r}, which it does not define")
        return target

    def _merge(self, first: Schema, second: Schema) -> Schema:
        """A keyword that both have, and that cannot be merged, stays behind in `allOf`."""
        if first.keys() - _ANNOTATIONS:
            self._step()
        merged = {**second, **first}
        for key in sorted(first.keys() & second.keys() - set(_ANNOTATIONS)):
            if key == "type":
                merged[key] = [name for name in _types(first) if name in _types(second)]
            elif key == "required":
                merged[key] = list(dict.fromkeys(required(first) + required(second)))
            elif key == "properties":
                ours, theirs = properties(first), properties(second)
                both = {k: {"allOf": [ours[k], theirs[k]]} for k in ours if k in theirs}
                merged[key] = {**ours, **theirs, **both}
            elif first[key] != second[key]:
                merged["allOf"] = [*merged.get("allOf", ()), {key: second[key]}]
        return merged
