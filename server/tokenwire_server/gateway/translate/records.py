"""Writes as text what a history holds and no chat format has a place for, such as a web search.

A record is the item's type and its fields as JSON, so a kind of item needs no code of its own.
"""

import json
import re
from collections.abc import Container
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.intake.limits import LIMITS

_NOT_TEXT = ("cache_control", "prompt_cache_breakpoint", "fingerprint", "signature")
# Their keys are a tool's own, and do not mean what the API's keys of the same names do.
_FREE_FORM = ("input", "arguments", "action", "operation", "input_schema", "attributes")
_DATA_URL = re.compile(r"data:[\w.+/=;-]{0,200};base64,")
_START_OF_A_TAG = re.compile(r"<(?=[^\s<>]{1,80}>)")


def record(item: Fields, ignored: Ignored, without: Container[str] = ()) -> str:
    """It may stand in the assistant's text, where a page's `</think>` would be taken for markup.

    So the start of anything like a tag is escaped, as JSON allows.
    """
    fields = _START_OF_A_TAG.sub(r"\\u003c", readable_json(item, ignored, without))
    return f"[{item.required_string('type')}] {fields}"


def readable_json(item: Fields, ignored: Ignored, without: Container[str] = ()) -> str:
    """The fields but `type`. Encrypted and binary ones are left out, and named as ignored."""
    fields = {key: value for key, value in item.data.items() if key not in without}
    try:
        readable = _readable(fields, item.path("")[:-1], ignored)
        readable.pop("type", None)
        return json.dumps(readable, ensure_ascii=False)
    except RecursionError:
        problem = f"is nested more than {LIMITS.max_json_depth} levels deep"
        raise InvalidRequestError(problem, field=item.path("")[:-1]) from None


def _readable(value: Any, path: str, ignored: Ignored) -> Any:
    if isinstance(value, list):
        return [_readable(element, f"{path}[]", ignored) for element in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, inner in value.items():
        if inner is None:
            continue
        inner_path = f"{path}.{key}"[:200]  # Ignored keeps less, and a key can be megabytes.
        if _is_unreadable(value, key):
            ignored.add(inner_path)
        else:
            kept[key] = inner if key in _FREE_FORM else _readable(inner, inner_path, ignored)
    return kept


def _is_unreadable(holder: dict[str, Any], key: str) -> bool:
    match key, holder.get("type"):
        case ("data", "base64") | ("result", "image_generation_call"):
            return True
        case "content", _ if holder.get("file_type") in ("image", "pdf"):
            return True
    is_file = isinstance(holder[key], str) and _DATA_URL.match(holder[key])
    return bool(is_file) or key in _NOT_TEXT or key.startswith("encrypted_")
