"""Decodes a compressed request body in small pieces, so that the reader can stop at any size."""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

from tokenwire.errors import InvalidRequestError
from tokenwire_server.gateway.http.errors import EncodingError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LARGEST_INPUT, _LARGEST_PIECE = 16 << 10, 256 << 10
_MOST_FRAMES = 10_000  # An empty frame is a few bytes to send, and takes a new decompressor.
_STATE = 256 << 10


class _Frame(Protocol):
    """The decompressor of one zstd frame or gzip member. It keeps what input it has not used."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _GzipMember:
    def __init__(self) -> None:
        self._inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)

    @property
    def eof(self) -> bool:
        return self._inflater.eof

    @property
    def unused_data(self) -> bytes:
        return self._inflater.unused_data

    def decompress(self, data: bytes, max_length: int) -> bytes:
        return self._inflater.decompress(self._inflater.unconsumed_tail + data, max_length)


_FRAMES: dict[str, Callable[[], _Frame]] = {
    "gzip": _GzipMember,
    "x-gzip": _GzipMember,
    "zstd": zstd.ZstdDecompressor,
}


class Decoder:
    """Both formats allow several frames in a row, as parallel compressors write them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._frame: _Frame | None = None
        self._frames = 0

    def memory(self, decoded: int) -> int:
        """Its own, after that many bytes. A zstd window can be a second copy of them all."""
        return _STATE + (decoded if self._name == "zstd" else 0)

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Each takes little work, and may be empty. Read them all before you give more data."""
        try:
            for start in range(0, len(data), _LARGEST_INPUT):
                yield from self._decode(data[start : start + _LARGEST_INPUT])
        except (zlib.error, zstd.ZstdError) as error:
            raise self._damaged(str(error)) from None

    def finish(self) -> None:
        if self._frame:
            raise self._damaged("it is cut off")

    def _decode(self, data: bytes) -> Iterator[bytes]:
        has_more = True
        while has_more:
            frame = self._frame or self._next_frame()
            yield (piece := frame.decompress(data, _LARGEST_PIECE))
            if frame.eof:
                self._frame, data = None, frame.unused_data
                has_more = bool(data)
            else:
                data, has_more = b"", len(piece) == _LARGEST_PIECE

    def _next_frame(self) -> _Frame:
        self._frames += 1
        if self._frames > _MOST_FRAMES:
            raise InvalidRequestError(
                f"the body has more than {_MOST_FRAMES} {self._name} frames; compress it as one",
                numbers={"limit": _MOST_FRAMES},
            )
        self._frame = _FRAMES[self._name]()
        return self._frame

    def _damaged(self, cause: str) -> InvalidRequestError:
        problem = f"the body is not valid {self._name}, which its Content-Encoding says it is"
        return InvalidRequestError(f"{problem}: {cause}")


def decoder_for(content_encoding: str) -> Decoder | None:
    """None for a plain body. One encoding inside another is refused, as it hides its work."""
    listed = (name.strip() for name in content_encoding.lower().split(","))
    names = [name for name in listed if name not in ("", "identity")]
    if len(names) > 1 or (names and names[0] not in _FRAMES):
        raise EncodingError(", ".join(names))
    return Decoder(names[0]) if names else None
