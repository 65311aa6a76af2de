"""Images, in the forms that callers hold them, as content parts."""

import binascii
import os
import sys
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire.wire.exif import ORIENTATION, orientation_of
from tokenwire.wire.fields import Fields, as_string

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def is_image(value: object) -> bool:
    """Whether this is a file's bytes, a path or a PIL image. A string never counts as a path."""
    pillow = sys.modules.get("PIL.Image")  # Whoever holds such an image has imported this.
    pictures = (pillow.Image,) if pillow else ()
    return isinstance(value, (bytes, bytearray, memoryview, os.PathLike, *pictures))


def image_part(value: Any, field: str) -> ContentPart:
    """Takes a URL, or anything that `is_image`."""
    if not is_image(value):
        url = as_string(value, field)
        return (
            ContentPart(image=data_of(url, field))
            if is_data_url(url)
            else ContentPart(image_url=url)
        )
    if isinstance(value, bytes | bytearray | memoryview):
        return ContentPart(image=bytes(value))
    try:
        data = Path(value).read_bytes() if isinstance(value, os.PathLike) else _as_png(value)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"cannot be read: {error}", field=field) from None
    return ContentPart(image=data)


def image_at(fields: Fields, key: str, field: str) -> ContentPart:
    """For an object that has OpenAI's `detail` beside its image."""
    part = image_part(fields.require(key).data[key], field)
    part.detail = fields.string("detail") or ""
    return part


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_of(url: str, field: str) -> bytes:
    """A data URL's bytes. Its image type is often wrong, so the server detects the type."""
    header, comma, content = url.partition(",")
    if not comma:
        raise InvalidRequestError("is a data URL without a comma before its data", field=field)
    if (kind := header[5:11].lower()) in ("audio/", "video/"):
        raise UnsupportedError(f"{kind[:-1]} is not supported", field=field)
    data = unquote_to_bytes(content) if "%" in content else content.encode()
    return from_base64(data, field) if header.rstrip().lower().endswith(";base64") else data


def from_base64(text: bytes, field: str) -> bytes:
    """Takes either alphabet, with or without padding and line breaks."""
    bare = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"is not valid base64: {error}", field=field) from None


def _as_png(picture: Any) -> bytes:
    from PIL.Image import Exif

    picture.load()
    exif = Exif()
    exif[ORIENTATION] = orientation_of(picture)
    if picture.mode not in _PNG_MODES:
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.save(file := BytesIO(), "PNG", compress_level=1, exif=exif)
    return file.getvalue()
