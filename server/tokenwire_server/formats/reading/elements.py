"""Turns a value that was written as nested tags into JSON, by what the tool's schema expects."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenwire_server.formats import schemas
from tokenwire_server.formats.reading.literals import Literals, in_json_string
from tokenwire_server.formats.schemas import Schema

_LITERALS = Literals()


@dataclass
class Element:
    key: str | None
    """None if its tag can only be that of an array's item."""
    may_be_item: bool = False
    text: str = ""
    children: list["Element"] = field(default_factory=list)
    is_closed: bool = False


class Expected:
    """What a tool's schema allows at one place in its arguments."""

    def __init__(self, options: list[Any], root: Schema) -> None:
        """The value follows one of the schemas in `options`. Without any, it may be anything."""
        self._root = root
        self._branches = [
            branch
            for schema in options or [True]
            for branch in schemas.possible_branches(schema, root)
        ]
        self._objects = [branch for branch in self._branches if branch["type"] == "object"]
        self._arrays = [branch for branch in self._branches if branch["type"] == "array"]
        self._known: dict[str | int | None, Expected] = {}
        self.types = schemas.types_in(self._branches)
        self.keys = {key for branch in self._objects for key in schemas.properties(branch)}

    def member(self, key: str) -> "Expected":
        if key in self.keys:
            listed = map(schemas.properties, self._objects)
            return self._inside(key, lambda: [found[key] for found in listed if key in found])
        others = (branch.get("additionalProperties", True) for branch in self._objects)
        return self._inside(None, lambda: [schema for schema in others if schema is not False])

    def item(self, index: int) -> "Expected":
        def options() -> Iterator[Any]:
            for branch in self._arrays:
                firsts = _positional_items(branch)
                yield firsts[index] if index < len(firsts) else branch.get("items", True)

        index = min(index, max(map(len, map(_positional_items, self._arrays)), default=0))
        return self._inside(index, lambda: list(options()))

    def nulls_beside(self, keys: Collection[str]) -> list[str]:
        """The keys that an object with these lacks, if null is all that it takes to fit."""
        fitting = [
            missing
            for branch, nullable in zip(self._objects, self._nullables, strict=True)
            if nullable.issuperset(
                missing := [k for k in schemas.required(branch) if k not in keys]
            )
            and (
                len(self._objects) == 1
                or self.keys.intersection(keys) <= {*schemas.properties(branch)}
            )
        ]
        return min(fitting, key=len, default=[])

    def lists(self, text: str) -> bool:
        return any(text in (schemas.listed_values(branch) or ()) for branch in self._branches)

    @cached_property
    def takes_empty_string(self) -> bool:
        return any(
            not branch.get("minLength") and "" in (schemas.listed_values(branch) or [""])
            for branch in self._branches
            if branch["type"] == "string"
        )

    @cached_property
    def _nullables(self) -> list[set[str]]:
        return [set(schemas.required_nullables(branch, self._root)) for branch in self._objects]

    def _inside(self, place: str | int | None, options: Callable[[], list[Any]]) -> "Expected":
        if place not in self._known:
            self._known[place] = Expected(options(), self._root)
        return self._known[place]


def _positional_items(branch: Schema) -> list[Any]:
    firsts = branch.get("prefixItems", branch.get("items"))
    return firsts if isinstance(firsts, list) else []


def as_json(element: Element, expected: Expected, omits_null: bool) -> str:
    """What was cut off is left open. `omits_null`: a member that is missing may stand for null."""
    children, types = element.children, expected.types
    if not children and (scalar := _scalar(element, expected)) is not None:
        return scalar
    if _is_array(children, expected):
        items = (as_json(child, expected.item(n), omits_null) for n, child in enumerate(children))
        return "[" + ", ".join(items) + "]" * element.is_closed
    if not children and "object" not in types:
        return "null" if "null" in types else '""'
    values: defaultdict[str, list[str]] = defaultdict(list)
    for child in children:
        key = child.key or ""
        values[key].append(as_json(child, expected.member(key), omits_null))
    if omits_null and element.is_closed:
        values |= {key: ["null"] for key in expected.nulls_beside(values)}
    members = (f'"{in_json_string(key)}": {_all_of(found)}' for key, found in values.items())
    return "{" + ", ".join(members) + "}" * element.is_closed


def _scalar(element: Element, expected: Expected) -> str | None:
    """None for an element that is empty, and not as a string."""
    text = element.text
    string = f'"{in_json_string(text)}' + '"' * element.is_closed
    if not element.is_closed or expected.lists(text):
        return string
    if text.strip():
        return _LITERALS.as_typed_json(text, expected.types) or string
    is_string = expected.takes_empty_string or (text and "string" in expected.types)
    return string if is_string else None


def _is_array(children: list[Element], expected: Expected) -> bool:
    if any(child.key is None for child in children):
        return True
    if ("array" in expected.types) != ("object" in expected.types):
        return "array" in expected.types
    if not children:
        return "array" in expected.types
    is_member = len(children) == 1 and children[0].key in expected.keys
    return not is_member and all(child.may_be_item for child in children)


def _all_of(values: list[str]) -> str:
    """A key that is repeated keeps all its values."""
    return values[0] if len(values) == 1 else f"[{', '.join(values)}]"
