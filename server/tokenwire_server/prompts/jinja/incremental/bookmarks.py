"""Skips the iterations of a template's main loop that an earlier render went through.

The loop's first iteration always runs, because it may look back at the last message. A bookmark
then jumps from the second iteration to the earlier render's last but one. The iterations between
did not see that render's last message, which the next request may replace.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2.runtime import LoopContext, Macro, Undefined
from jinja2.utils import Namespace

from tokenwire_server.prompts.jinja.incremental.loop_analysis import Reads

Shaped = Sequence[dict[str, Any]]
"""Messages as a template reads them. Two count as the same only if they are the same object."""
_PURE_FUNCTIONS = ("range", "dict", "namespace", "raise_exception")


class CannotResumeError(Exception):
    """Something that the skipped iterations would read has changed, or cannot be compared."""


@dataclass(frozen=True)
class Bookmark:
    messages: Shaped
    head: str
    """The text up to the second iteration."""
    inputs: object
    """All that the skipped iterations can read, as it was at the second iteration."""
    index: int
    """The iteration at which the next render resumes."""
    namespaces: Mapping[str, Mapping[str, Any]]
    """As they were when that iteration began."""
    offset: int
    """How many characters had been written by then."""
    size: int
    """An estimate of its bytes in memory, without the messages."""


class HookedRender:
    """One render, from a bookmark or from the start, which leaves a new bookmark."""

    def __init__(
        self, reads: Reads, functions: Mapping[str, Any], messages: Shaped, start: Bookmark | None
    ) -> None:
        self._reads = reads
        self._pure = {id(functions[name]) for name in _PURE_FUNCTIONS}
        self._messages = messages
        self._message_ids = set(map(id, messages))
        self._start = start
        self._frozen_size = 0
        self._head = ""
        self._inputs: object = None
        self._stops: set[int] = set()
        self.hooks = {"enter": self._enter, "visit": self._visit, "stops": self._stops}
        self.pieces: list[str] = []
        """What the template has written. At the bookmark, it is emptied."""
        self.skipped = 0
        """How many characters come before those pieces."""
        self.bookmark: Bookmark | None = None

    def _enter(self, items: Any, values: dict[str, Any]) -> Any:
        if type(items) is list and len(items) > 3:
            self._items, self._values = items, values
            self._mark_at = len(items) - 2
            self._stops.update((1, self._mark_at))
        return items

    def _visit(self, loop: LoopContext) -> bool:
        """Runs at the second iteration and at the new bookmark. True if it skipped ahead."""
        if loop.index0 == self._mark_at:
            namespaces = {name: dict(attributes) for name, attributes in self._namespaces().items()}
            self._frozen(namespaces)  # Raises if a value could change later.
            offset = self.skipped + sum(map(len, self.pieces))
            size = self._frozen_size + 4 * len(self._head) + 120 * len(self._messages)
            self.bookmark = Bookmark(
                self._messages, self._head, self._inputs, self._mark_at, namespaces, offset, size
            )
            return False
        self._head, self._inputs = "".join(self.pieces), self._inputs_until(self._mark_at)
        if not (start := self._start):
            return False
        inputs = self._inputs if start.index == self._mark_at else self._inputs_until(start.index)
        if start.index > self._mark_at or (self._head, inputs) != (start.head, start.inputs):
            raise CannotResumeError
        for name, attributes in self._namespaces().items():
            attributes.update(start.namespaces[name])
        for _ in range(start.index - 2):
            next(loop)
        self.pieces.clear()
        self.skipped = start.offset
        return True

    def _namespaces(self) -> dict[str, dict[str, Any]]:
        return {
            name: value._Namespace__attrs
            for name, value in self._values.items()
            if type(value) is Namespace
        }

    def _inputs_until(self, index: int) -> object:
        values: dict[str, Any] = self._values | self._namespaces()
        for name in self._reads.nearby:
            if type(values[name]) is list:
                values[name] = values[name][: index + 1]
        # Two names for one namespace behave differently from two equal namespaces.
        identities = list(map(id, self._namespaces().values()))
        aliases = [*map(identities.index, identities)]
        return self._frozen([self._items[: index + 1], values, aliases])

    def _frozen(self, value: Any) -> object:
        """A snapshot that is equal only for values that render alike, unlike 1 and 1.0."""
        kind = type(value)
        self._frozen_size += 64 + sys.getsizeof(value)
        if kind in (str, int, bool) or value is None:
            return kind, value
        if kind is float:
            return kind, repr(value)
        if id(value) in self._message_ids or id(value) in self._pure:
            return id(value)  # The bookmark keeps its messages, so no other object gets their ids.
        if kind in (list, tuple):
            if self._message_ids.issuperset(ids := tuple(map(id, value))):
                return kind, ids
            return kind, tuple(map(self._frozen, value))
        if kind is dict:
            return kind, self._frozen([*value.items()])
        if kind is Undefined:
            return kind
        if kind is Macro and value.name in self._reads.macros:
            return kind, value._func.__code__
        raise CannotResumeError
