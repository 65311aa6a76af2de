"""What a schema asks of a string, as regular expressions, for strings that are not JSON's."""

import re
from itertools import accumulate

from tokenwire_server.formats.schemas import InexpressibleError, Schema, count

_ANY = "(?s:.)*"
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = r"[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
# The formats that OpenAI's strict mode knows. JSON Schema lets us ignore any other.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS % 3}::{_GROUPS % 2}",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_MAX_GROUPS = 200
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def string_conditions(branch: Schema) -> list[str]:
    """Regular expressions that the whole string must match."""
    conditions = []
    if "pattern" in branch:
        pattern = str(branch["pattern"])
        if pattern.count("(") > _MAX_GROUPS:
            raise InexpressibleError(f"has a pattern with more than {_MAX_GROUPS} groups")
        conditions.append(_matching_anywhere(pattern))
    least, most = count(branch, "minLength") or 0, count(branch, "maxLength")
    if most is not None and least > most:
        raise InexpressibleError("has a minLength above its maxLength")
    if least or most is not None:
        conditions.append(f"(?s:.){{{least},{'' if most is None else most}}}")
    if str(branch.get("format")) in _FORMATS:
        conditions.append(_FORMATS[branch["format"]])
    return conditions


def _matching_anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    return "|".join(map(_whole, alternatives))


def _whole(parts: list[str]) -> str:
    depths = list(accumulate((part == "(") - (part == ")") for part in parts))
    inside = "".join(parts[1:-1]).removeprefix("?:")
    is_one_group = len(parts) > 2 and all(depths[:-1])
    if is_one_group and not inside.startswith("?"):
        return _matching_anywhere(inside)
    parts = parts[1:] if parts[:1] == ["^"] else [_ANY, *parts]
    return "".join(parts[:-1] if parts[-1:] == ["$"] else [*parts, _ANY])
