"""How a model writes a turn, as data. One reader and one grammar writer run on it.

Its strings are patterns: literal text in which a marker token stands as its spelling, and a hole
such as NAME stands for what differs from call to call.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

NAME, KEY, ID, NUMBER, ARGUMENTS = HOLES = ("‹name›", "‹key›", "‹id›", "‹number›", "‹arguments›")
JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Delimiters(NamedTuple):
    """What stands before and after a text."""

    opener: str
    closer: str


class KeyOrder(Enum):
    GIVEN = "as given"
    SORTED = "sorted"
    CASELESS = "sorted without regard to case"


@dataclass(frozen=True)
class Notation:
    """How arrays and objects are written. The defaults are JSON's."""

    quote: str = '"'
    """Around a string: JSON's, Python's `'`, or a family's own, inside which nothing is escaped."""
    bare_keys: bool = False
    compact: bool = False
    """No space follows a comma or a colon."""
    key_order: KeyOrder = KeyOrder.GIVEN


@dataclass(frozen=True)
class JsonObject:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class Record:
    """The name and the arguments are members of one JSON object, which is read in any order."""

    pattern: str
    name_key: str
    arguments_key: str


class Argument(NamedTuple):
    """What stands before and after a value of these JSON types. `before` holds KEY."""

    types: tuple[str, ...]
    before: str
    after: str


@dataclass(frozen=True)
class ArgumentList:
    """Keys and values follow one another.

    Where strings are spelled like other values, only the tool's schema can tell them apart.
    """

    spellings: tuple[Argument, ...]
    separator: str = ""
    escapes: bool = False
    """Strings have backslash escapes. Otherwise they are written as they are."""


@dataclass(frozen=True)
class NestedTags:
    """Every value stands in tags, and an array or an object is the tags of its values.

    Nothing is quoted, so only the tool's schema tells a string from a number.
    """

    argument: Delimiters
    """Its opener holds KEY, as that of `member` does. A closer may repeat it."""
    member: Delimiters
    item: Delimiters
    omits_null: bool = False
    """An argument or a member that is null is not written."""


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A run of calls is `opener head body tail (separator head body tail)* closer`."""

    opener: str = ""
    head: str = ""
    other_heads: tuple[str, ...] = ()
    """These are read, but never asked for."""
    body: JsonObject | Record | ArgumentList | NestedTags = JsonObject()
    tail: str = ""
    separator: str | None = None
    """None if a turn has only one call."""
    closer: str = ""
    notation: Notation = Notation()
    inside_text: bool = True
    """A run may start in the middle of a text. Otherwise only where a section starts."""
    text_follows: bool = False
    """The template puts a turn's text after its calls."""
    must_be_offered: bool = False
    """It is a call only if it names one of the request's tools, whatever marker announces it."""
    in_grammar: bool = True
    """False for a variant that is read if the model writes it, but never asked for."""

    @property
    def unwrapped_head(self) -> str:
        """The head from the tag that holds the name, if other markup wraps it: models drop that."""
        if isinstance(self.body, NestedTags) and self.opener.strip():
            return self.head
        start = self.opener + self.head
        wrapper, _, tag = start.rpartition(NAME)[0].rpartition("<")
        return start[len(wrapper) :] if wrapper.strip() and ">" not in tag else ""


@dataclass(frozen=True, kw_only=True)
class Syntax:
    thought: Delimiters | None = None
    padding: str = ""
    """Characters that are layout, not text, at both ends of a thought and right after it."""
    thought_is_guessed: bool = False
    """Nothing shows that the model thinks, so a thought counts only once it is closed."""
    lone_closer: bool = False
    """A turn without a thought may begin with the closer of one."""
    answer: Delimiters | None = None
    """Around the answer. Without an opener, the closer counts only at the end of the turn."""
    preamble: Delimiters | None = None
    """Around a text that calls follow."""
    other_answer_openers: tuple[str, ...] = ()
    """These are read, but never asked for."""
    calls: tuple[Calls, ...] = ()
    """The spellings of calls, in the order in which the reader tries them."""
    short_ids: bool = False
    """A call's id must be nine letters and digits."""

    @property
    def wraps_sections(self) -> bool:
        """Every text has a header, as thoughts and calls do."""
        return bool(self.answer and self.answer.opener)

    def patterns(self) -> Iterator[str]:
        for block in (self.thought, self.answer, self.preamble):
            yield from block or ()
        yield from self.other_answer_openers
        for calls in self.calls:
            yield from (calls.opener, calls.head, calls.tail, calls.separator or "", calls.closer)
            yield calls.notation.quote
            if isinstance(calls.body, ArgumentList):
                yield calls.body.separator
                for spelling in calls.body.spellings:
                    yield from (spelling.before, spelling.after)
            elif isinstance(calls.body, NestedTags):
                yield from (*calls.body.argument, *calls.body.member, *calls.body.item)
