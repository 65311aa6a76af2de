"""Takes the metadata out of a PNG or JPEG file, so that a fault there cannot spoil the picture.

Pillow parses every chunk that it knows, and gives up on the file if one is large or malformed.
Viewers skip such a chunk.
"""

import re
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PNG_CHUNK = re.compile(rb"(.{4})([A-Za-z]{4})", re.DOTALL)
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_EXIF_AS_HEX = "Raw profile type exif"  # As ImageMagick writes it.
# The texts that can state an orientation, and the names under which Pillow looks for them.
_PNG_KEYWORD = re.compile(rb"(exif|XML:com\.adobe\.xmp|Raw profile type exif)\0")
_INFO_KEYS = {b"exif": "exif", b"XML:com.adobe.xmp": "xmp", _EXIF_AS_HEX.encode(): _EXIF_AS_HEX}
_MOST_INFLATED = 4 << 20

_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
# Whole JFIF and Adobe segments say which colour space the pixels are in.
_COLOUR_SPACE = re.compile(rb"\xe0..JFIF\0.{9}|\xee..Adobe.{7}", re.DOTALL)

Info = dict[str, bytes | str]


class Stripped(NamedTuple):
    data: bytes
    info: Info
    """The removed parts that can state an orientation, as entries for a picture's `info`."""


def strip_metadata(data: bytes) -> Stripped:
    """Any other format is left as it is, and so is whatever follows a break in the structure."""
    info: Info = {}
    if not data.startswith((_PNG, _JPEG)):
        return Stripped(data, info)
    find = _png_metadata if data.startswith(_PNG) else _jpeg_metadata
    kept, view, position = BytesIO(), memoryview(data), 0
    for start, end in find(data, info):
        kept.write(view[position:start])
        position = end
    if not position:
        return Stripped(data, info)
    kept.write(view[position:])
    return Stripped(kept.getvalue(), info)


def _png_metadata(data: bytes, info: Info) -> Iterator[tuple[int, int]]:
    """Where each ancillary chunk but tRNS lies. It fills `info` on the way."""
    texts: dict[str, tuple[bytes, slice]] = {}
    end = len(_PNG)
    while (chunk := _PNG_CHUNK.match(data, end)) and (kind := chunk[2]) != b"IEND":
        start, end = end, chunk.end() + int.from_bytes(chunk[1]) + 4
        if kind[:1].isupper() or kind == b"tRNS":
            continue
        yield start, end
        if kind == b"eXIf":
            texts["exif"] = kind, slice(chunk.end(), end - 4)
        elif kind in _PNG_TEXTS and (keyword := _PNG_KEYWORD.match(data, chunk.end(), end - 4)):
            texts[_INFO_KEYS[keyword[1]]] = kind, slice(keyword.end(), end - 4)
    for key, (kind, place) in texts.items():  # Only the last of each name is ever inflated.
        text = _png_text(kind, data[place])
        info[key] = text.decode("latin-1") if key == _EXIF_AS_HEX else text


def _png_text(kind: bytes, content: bytes) -> bytes:
    """`content` is what follows the keyword."""
    if kind == b"zTXt":
        return _inflated_start(content[1:])
    if kind == b"iTXt":  # Two flags, a language and a translated keyword come first.
        text = content[2:].split(b"\0", 2)[-1]
        return text if content.startswith(b"\0") else _inflated_start(text)
    return content


def _inflated_start(packed: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, _MOST_INFLATED)
    except zlib.error:
        return b""


def _jpeg_metadata(data: bytes, info: Info) -> Iterator[tuple[int, int]]:
    """Where each application segment before the first scan lies. It fills `info` on the way."""
    exif, end = bytearray(), 2
    while segment := _JPEG_SEGMENT.match(data, end):
        start, end = end, segment.start(2) + max(int.from_bytes(segment[2]), 2)
        marker = segment[1]
        if not b"\xe0" <= marker <= b"\xef" or _COLOUR_SPACE.match(data, segment.start(1), end):
            continue
        yield start, end
        if marker == b"\xe1" and data.startswith(_EXIF, segment.end(), end):
            exif += data[segment.end() + len(_EXIF) : end]  # A long one takes several segments.
        elif marker == b"\xe1" and data.startswith(_XMP, segment.end(), end):
            info["xmp"] = data[segment.end() + len(_XMP) : end]
    if exif:
        info["exif"] = bytes(exif)
