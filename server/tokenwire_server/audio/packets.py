"""Reads the packets of a file's first audio track, and refuses a file that has lost some."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import av

from tokenwire.errors import InvalidRequestError
from tokenwire_server.audio.bare_streams import timed_sound
from tokenwire_server.work import stop_if_abandoned

# FFmpeg also reads playlists and the like, which name other files and addresses to open. So only
# plain containers are allowed, and they may use no protocol.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,ogg,flac,matroska",
    "protocol_whitelist": "none",
    "max_probe_packets": "2",  # Searching a WAV for another codec takes longer than decoding it.
}
# Recorders leave half a packet at the end of a file, and taggers leave bytes that look like some.
MOST_DAMAGED_SECONDS = 0.5
_BARE_STREAMS = ("mp3", "aac")
_BYTES_BETWEEN_BLOCKS = 1024  # The headers of Matroska and Ogg take fewer.


def packets(data: bytes, field: str) -> Iterator[Any]:
    with av.open(BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
        if not file.streams.audio:
            raise InvalidRequestError("has no audio track", field=field)
        track, kind = file.streams.audio[0], file.format.name.partition(",")[0]
        reached = lost = 0.0
        end = skipped = skipped_before = 0
        try:
            for packet in timed_sound(file, data) if kind in _BARE_STREAMS else file.demux():
                stop_if_abandoned()
                if packet.pos is not None:  # The packets of one block share its position.
                    skipped += max(packet.pos - end, 0)
                    end = max(packet.pos, end) + packet.size
                if packet.stream is not track:
                    continue
                if packet.pts is not None:
                    time = float(packet.pts * packet.time_base)
                    gap = time - reached if reached else 0
                    # Ogg gives the first packet after a hole the time at which the hole began.
                    lost += _seconds_lost(kind, gap, max(skipped, skipped_before))
                    if lost > MOST_DAMAGED_SECONDS:
                        raise damaged(reached, field)
                    reached, skipped, skipped_before = time + seconds_of(packet), 0, skipped
                yield packet
        except av.InvalidDataError:
            raise damaged(reached, field) from None


def _seconds_lost(kind: str, gap: float, skipped_bytes: int) -> float:
    """FFmpeg skips damage unasked. Some containers also have gaps where nothing was recorded."""
    if kind in _BARE_STREAMS:  # Their times are exact, and one stretch of junk makes many gaps.
        return gap
    has_skipped = kind in ("matroska", "ogg") and skipped_bytes > _BYTES_BETWEEN_BLOCKS
    return gap if gap > MOST_DAMAGED_SECONDS and (kind == "flac" or has_skipped) else 0


def damaged(seconds: float, field: str) -> InvalidRequestError:
    return InvalidRequestError(f"is damaged at about {seconds:.0f} seconds", field=field)


def seconds_of(packet: Any) -> float:
    unit = packet.time_base
    return float(packet.duration * unit.numerator / unit.denominator) if packet.duration else 0
