"""Learns how a call's arguments are spelled."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from tokenwire_server.formats.deriving.samples import (
    KEYS,
    LINES,
    MIXED,
    NUMBER_VALUE,
    OF_EACH_TYPE,
    ONE,
    VALUE,
    Samples,
    UnderivableError,
    turn,
)
from tokenwire_server.formats.syntax import (
    ARGUMENTS,
    KEY,
    NAME,
    NUMBER,
    Argument,
    ArgumentList,
    Delimiters,
    JsonObject,
    KeyOrder,
    NestedTags,
    Notation,
    Record,
)

BODY = "\0"
"""Stands for a call's body in a turn's pattern."""
_KEY = KEYS[0]
# A template that was given a dict where it expects JSON text prints Python's form of it.
_OBJECT = re.compile(rf"""\{{\s*(\\?["']){_KEY}\1\s*:\s*\1{VALUE}\1\s*\}}""")
_QUOTED_OBJECT = re.compile(rf'"(?=\{{\\){_OBJECT.pattern}"')
_STRING = r"""["'][^"'{}]*["']"""
_MEMBER = rf"{_STRING}\s*:\s*(?:{_STRING}|{NUMBER}|{ARGUMENTS})"
_RECORD = re.compile(rf"\{{\s*{_MEMBER}(?:\s*,\s*{_MEMBER})+\s*\}}")
_VALUE_OF = {
    "number": str(NUMBER_VALUE),
    "boolean": "[Tt]rue",
    "null": "null|[Nn]one",
    "array": r"\[.*\]",
    "object": r"\{.*\}",
}


class Body(NamedTuple):
    spelling: JsonObject | Record | ArgumentList | NestedTags
    notation: Notation
    text: str
    """How the body of a call with the arguments ONE is written, as a pattern."""

    def hidden_in(self, samples: Samples, written: str) -> str:
        return _pattern(samples, written).replace(self.text, BODY)


def derive_body(samples: Samples) -> Body:
    call = _call(samples, ONE)
    if call is None:
        raise UnderivableError("the chat template does not write a call's name and arguments")
    if ARGUMENTS not in call:
        return _ListDeriver(samples, call).derive()
    nested = _call(samples, {_KEY: OF_EACH_TYPE["array"]}) or ""
    notation = Notation(compact=f'{VALUE}","{VALUE}' in nested, key_order=_key_order(samples))
    for found in _RECORD.finditer(call):
        name = re.search(rf"""["']([^"']*)["']\s*:\s*["']{NAME}["']""", found[0])
        arguments = re.search(rf"""["']([^"']*)["']\s*:\s*{ARGUMENTS}""", found[0])
        if name and arguments:
            return Body(Record(found[0], name[1], arguments[1]), notation, found[0])
    return Body(JsonObject(), notation, ARGUMENTS)


def _call(samples: Samples, arguments: dict[str, Any]) -> str | None:
    written = samples.written(turn("", arguments))
    return None if written is None else _pattern(samples, written)


def _pattern(samples: Samples, written: str) -> str:
    """Names, ids, JSON arguments and the numbers that count calls become holes."""
    text = _OBJECT.sub(ARGUMENTS, _QUOTED_OBJECT.sub(ARGUMENTS, samples.as_pattern(written)))
    atoms = samples.markers.atoms(text)
    return "".join(NUMBER if atom in ("0", "1", "2") else atom for atom in atoms)


def _key_order(samples: Samples) -> KeyOrder:
    written = samples.written(turn("", MIXED)) or ""
    order = sorted(MIXED, key=written.find)
    if order == sorted(MIXED):
        return KeyOrder.SORTED
    return KeyOrder.CASELESS if order == sorted(MIXED, key=str.lower) else KeyOrder.GIVEN


class _ListDeriver:
    """Compares a call that has one string with a call that has two, and with other types."""

    def __init__(self, samples: Samples, call: str) -> None:
        self._samples = samples
        two = _call(samples, dict.fromkeys(KEYS, VALUE)) or ""
        if call.count(VALUE) != 1 or two.count(VALUE) != 2 or call.find(_KEY) > call.find(VALUE):
            raise UnderivableError("the chat template does not write each key before its value")
        to_key, _, rest = call.partition(_KEY)
        to_end = _keyed(rest.partition(VALUE)[2])
        to_next_key = _keyed(two.split(VALUE)[1].partition(KEYS[1])[0])
        after = samples.without_next_lead(samples.shared_start(to_end, to_next_key))
        key_opener = samples.shared_end(to_key, to_next_key.removeprefix(after))
        self._separator = to_next_key.removeprefix(after).removesuffix(key_opener)
        self._before_body = to_key.removesuffix(key_opener)
        self._after_body = to_end.removeprefix(after)
        self._text = call.removeprefix(self._before_body).removesuffix(self._after_body)

    def derive(self) -> Body:
        types: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        before, _, after = _keyed(self._text).partition(VALUE)
        if tags := self._nested_tags(Delimiters(before, after)):
            return Body(tags, Notation(key_order=_key_order(self._samples)), self._text)
        types[before, after].append("string")
        # Some templates wrap a string differently once it has line breaks.
        lines = self._argument(LINES)
        long_before, long_after = lines.partition(VALUE)[0], lines.rpartition(VALUE)[2]
        if (long_before, long_after) not in types:
            types[long_before, long_after].append("string")
        values: dict[str, str] = {}
        number = ("", "")
        for kind, value in OF_EACH_TYPE.items():
            pattern = (
                rf"(.*?{KEY}.*{'?' if kind in ('array', 'object') else ''})({_VALUE_OF[kind]})(.*)"
            )
            if found := re.fullmatch(pattern, self._argument(value), re.DOTALL):
                around, values[kind] = (found[1], found[3]), found[2]
            elif kind != "null":
                raise UnderivableError(f"the chat template writes a JSON {kind} in no known way")
            else:
                around = number
            number = around if kind == "number" else number
            types[around] += ["integer", "number"] if kind == "number" else [kind]
        escapes = LINES not in lines
        spellings = tuple(Argument(tuple(kinds), *around) for around, kinds in types.items())
        notation = self._notation(values["array"], values["object"])
        if notation.quote == '"' and after.startswith("'"):
            notation = replace(notation, quote="'")
        return Body(ArgumentList(spellings, self._separator, escapes), notation, self._text)

    def _nested_tags(self, argument: Delimiters) -> NestedTags | None:
        """Set if an array of two is an array of one twice over, with no brackets or commas."""

        def inside(value: Any) -> str:
            written, opener, closer = self._argument(value).strip(), *map(str.strip, argument)
            is_same = written.startswith(opener) and written.endswith(closer)
            return written[len(opener) : len(written) - len(closer)].strip() if is_same else ""

        one, two, mapping = map(inside, ([VALUE], [VALUE, VALUE], {_KEY: VALUE}))
        item, member = (Delimiters(*text.partition(VALUE)[::2]) for text in (one, mapping))
        if (
            self._separator.strip()
            or two.removeprefix(one).strip() != one
            or not all(part.strip() for part in (*argument, *item, *member))
            or KEY not in member.opener
        ):
            return None
        argument = Delimiters(argument.opener, argument.closer + self._separator)
        with_null = self._samples.written(turn("", {_KEY: VALUE, KEYS[1]: None}))
        return NestedTags(argument, member, item, omits_null=with_null is None)

    def _argument(self, value: Any) -> str:
        call = _keyed(_call(self._samples, {_KEY: value}) or "")
        return call.removeprefix(self._before_body).removesuffix(self._after_body)

    def _notation(self, array: str, mapping: str) -> Notation:
        quote = array[1:].partition(VALUE)[0].strip()
        if not quote:
            raise UnderivableError(
                "the chat template writes the strings in an array without quotes"
            )
        return Notation(
            quote="'" if quote == '"' and f"'{VALUE}'" in mapping else quote,
            bare_keys=mapping[1:].lstrip().startswith("probe"),
            compact=", " not in array,
            key_order=_key_order(self._samples),
        )


def _keyed(text: str) -> str:
    return text.replace(_KEY, KEY)
