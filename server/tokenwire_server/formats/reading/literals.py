"""Reads a value that is written in JSON or nearly so. The text is rewritten, and never run."""

import json
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto

import regex

from tokenwire_server.formats import schemas
from tokenwire_server.formats.reading.cursor import Cursor, Emit, Exits, Reading, Rule
from tokenwire_server.formats.reading.patterns import GAP, ahead

ESCAPE = Rule(
    r"\\(?:x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|[^xuU\ud800\ud801])", firsts="\\"
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|[\"'\\/bfnrt])")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# Some templates put Python's quotes around a text without escaping the apostrophes in it.
_AFTER_STRING = r"[,:)\]}]"
_QUOTED = rf"""(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|'(?!\s*+(?:{_AFTER_STRING}|\Z)))*+')"""
_encode_string = json.JSONEncoder(ensure_ascii=False).encode


def in_json_string(text: str) -> str:
    return _encode_string(text)[1:-1]


def from_escaped(text: str) -> str:
    """The inside of a Python or JSON string, as the inside of a JSON string."""
    parts = _ESCAPE.split(text)
    parts[::2] = map(in_json_string, parts[::2])
    parts[1::2] = map(_json_escape, parts[1::2])
    return "".join(parts)


def _json_escape(code: str) -> str:
    if code[0] in "xU":
        return json.dumps(chr(int(code[1:], 16)))[1:-1]
    return code if code == "'" else f"\\{code}"


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # NaN and Infinity are not JSON.
    except (ValueError, RecursionError):
        return False
    return True


class _Mark(Enum):
    OPEN = auto()
    CLOSE = auto()
    STOP = auto()


class Literals:
    """Values in JSON, with Python's quotes and words, bare keys, or a family's own quote."""

    def __init__(self, raw_quote: str = "", stops: Sequence[Rule] = (), loose: bool = True) -> None:
        """`stops` end a value that never closes. Without `loose`, only JSON's quotes count."""
        self._raw_quote = raw_quote
        escaped = re.escape(raw_quote)
        strings = {'"': Exits([ESCAPE, Rule('"', _Mark.CLOSE, '"')])}
        if loose and not escaped:
            strings["'"] = Exits([ESCAPE, Rule(f"'{ahead(GAP + _AFTER_STRING)}", _Mark.CLOSE, "'")])
        if escaped:
            strings[raw_quote] = Exits([Rule(escaped, _Mark.CLOSE, raw_quote[0])])
        starts = [Rule(re.escape(quote), inside, quote[0]) for quote, inside in strings.items()]
        starts = [*reversed(starts), *stops, Rule(r"[\[{]", _Mark.OPEN, "[{")]
        self._nested = Exits([*starts, Rule(r"[\]}]", _Mark.CLOSE, "]}")])
        self._outermost = Exits([*starts, Rule(r"[,)\]}\n]", _Mark.STOP, ",)]}\n")])
        raw = rf"{escaped}(?P<raw>.*?){escaped}|" if escaped else ""
        bare = rf"(?:(?!{escaped})[^\s,:\[\]{{}}\"])" if escaped else r"[^\s,:\[\]{}\"']"
        others = r"(?P<spare>,(?=\s*+[\]}]))|(?P<unclosed>[\"'].*)|\s++"
        # Before Python 3.11.5, `re` gets a possessive group wrong. Debian 12 has 3.11.2.
        self._part = regex.compile(
            rf"{raw}{_QUOTED}|(?P<bare>{bare}(?:{bare}| )*+)(?P<colon>:)?|{others}", regex.DOTALL
        )

    def scan(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """Emits one value as it is written, and says whether it was whole."""
        depth = 0
        while found := (yield from cursor.until(self._nested if depth else self._outermost, emit)):
            inside = found.meaning
            if isinstance(inside, Exits):
                while found and found.meaning is not _Mark.CLOSE:
                    emit(cursor.take(found))
                    found = yield from cursor.until(inside, emit)
                if not found:
                    break
            elif inside in (_Mark.OPEN, _Mark.CLOSE):
                depth += 1 if inside is _Mark.OPEN else -1
            else:
                return not depth
            emit(cursor.take(found))
            if not depth:
                return True
        return False

    def as_json(self, text: str) -> str | None:
        """The value as strict JSON, unchanged if it is JSON already. None if it is no value."""
        text = text.strip()
        if not (self._raw_quote and self._raw_quote in text) and is_json(text):
            return text
        rewritten = self._part.sub(_as_json, text)
        return rewritten if is_json(rewritten) else None

    def as_typed_json(self, text: str, types: Collection[str]) -> str | None:
        """For a text without quotes, its JSON if one of `types` allows it. None for a string."""
        if (value := self.as_json(text)) is None:
            return None
        kind = schemas.narrowest_type_of(json.loads(value))
        is_allowed = (kind != "string" and kind in types) or (
            kind == "null" and "string" not in types
        )
        return value if is_allowed else None


def _as_json(part: regex.Match[str]) -> str:
    match part.lastgroup:
        case "raw":
            return _encode_string(part["raw"])
        case "quoted":
            return f'"{from_escaped(part[0][1:-1])}"'
        case "colon":
            return f"{_encode_string(part['bare'].strip())}:"
        case "bare":
            return _PYTHON_WORDS.get(part[0].strip(), part[0])
    return "" if part.lastgroup == "spare" else part[0]
