"""A custom tool takes one free text. The model calls it as a function of one string."""

import json
import re
from contextlib import suppress

import msgspec

PARAMETERS = json.dumps(
    {
        "type": "object",
        "properties": {"input": {"type": "string", "description": "The tool's whole input."}},
        "required": ["input"],
    }
)
_OPENING = re.compile(r'\s{0,20}\{\s{0,20}"input"\s{0,20}:\s{0,20}"')
_LONGEST_OPENING = 90
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE_OR_END = re.compile(
    rf"(?P<unfinished>(?=\\)(?:{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?\Z)"
    rf'|{_HIGH}{_LOW}|\\u{_HEX}{{4}}|\\.|"',
    re.DOTALL,
)


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Takes the text out of a call's arguments while they are written."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._held = ""
        self._has_begun = self._has_ended = False

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def feed(self, arguments: str) -> str:
        """Returns what these add to the text."""
        if self._has_ended or (not self._has_begun and len(self._held) > _LONGEST_OPENING):
            return ""
        self._held += arguments
        if not self._has_begun:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._has_begun, self._held = True, self._held[opening.end() :]
        self._parts.append(more := self._unescape_held())
        return more

    def finish(self, arguments: str, is_whole: bool) -> str:
        """Takes all the arguments, and returns the rest of the text.

        Where they have another shape than was asked for, the text is their `input`, or their only
        string, or else all of them. The tool can then tell the model what is wrong.
        """
        if self._has_begun or not is_whole:
            return ""
        match _parsed(arguments):
            case {"input": str(text)} | str(text):
                pass
            case dict(fields) if [*map(type, fields.values())] in ([], [str]):
                text = "".join(fields.values())
            case _:
                text = arguments
        self._parts.append(text)
        return text

    def leaves_out_some_of(self, arguments: str) -> bool:
        parsed, text = _parsed(arguments), self.text
        values = [*parsed.values()] if isinstance(parsed, dict) else [parsed]
        return text != arguments and values not in ([], [text])

    def _unescape_held(self) -> str:
        held, pieces, start = self._held, [], 0
        self._held = ""
        for found in _ESCAPE_OR_END.finditer(held):
            pieces.append(held[start : found.start()])
            if found["unfinished"] or found[0] == '"':
                self._held, self._has_ended = found[0], found[0] == '"'
                return "".join(pieces)
            # What JSON does not allow, such as `\d` or half of a character, stays as written.
            character = _parsed(f'"{found[0]}"')
            pieces.append(character if isinstance(character, str) else found[0])
            start = found.end()
        return "".join(pieces) + held[start:]


def _parsed(text: str) -> object:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return None
