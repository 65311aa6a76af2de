"""Reads a multipart/form-data body, in which files are uploaded."""

from typing import Any

from python_multipart import create_form_parser

from tokenwire.errors import InvalidRequestError
from tokenwire.wire.fields import Fields
from tokenwire_server.intake.limits import LIMITS

_MOST_PARTS = 64
_IN_MEMORY: Any = {"MAX_MEMORY_FILE_SIZE": LIMITS.max_request_bytes}


def parse_form(content_type: str, data: bytearray) -> Fields:
    """Each value is bytes. A name that ends with [] has a list of them, and loses that ending."""
    if not content_type.lower().startswith("multipart/form-data"):
        raise InvalidRequestError("the body must be multipart/form-data")
    parts: list[tuple[bytes | None, bytes]] = []

    def take(part: Any) -> None:
        value = part.file_object.getvalue() if hasattr(part, "file_object") else part.value
        parts.append((part.field_name, value or b""))
        if len(parts) > _MOST_PARTS:
            raise InvalidRequestError(f"the form has more than {_MOST_PARTS} fields")

    try:
        parser = create_form_parser({"Content-Type": content_type.encode()}, take, take, _IN_MEMORY)
        parser.write(bytes(data))
        parser.finalize()
    except ValueError as error:
        raise InvalidRequestError(f"the form is not valid: {error}") from None
    values: dict[str, Any] = {}
    for given, value in parts:
        if (name := (given or b"").decode(errors="replace")).endswith("[]"):
            values.setdefault(name, []).append(value)
        elif name in values:
            raise InvalidRequestError("is given twice", field=name[:80])
        else:
            values[name] = value
    return Fields({name.removesuffix("[]"): value for name, value in values.items()})
