"""An audio file as mono samples. All use of FFmpeg's libraries is here."""

from collections.abc import Iterator
from io import BytesIO
from itertools import groupby
from typing import Any

import av
import numpy as np

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire_server.audio.clips import Samples
from tokenwire_server.work import charge, stop_if_abandoned

# FFmpeg also reads playlists and the like, which name other files and addresses to open. So only
# plain containers are allowed, and they may use no protocol.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,ogg,flac,matroska",
    "protocol_whitelist": "none",
    "max_probe_packets": "2",  # Searching a WAV for another codec takes longer than decoding it.
}
_NOT_AUDIO = "is not a WAV, MP3, M4A, OGG, FLAC or WebM file, or its header is damaged"
# Recorders leave half a packet at the end of a file, and taggers leave bytes that look like some.
_MOST_DAMAGED_SECONDS = 0.5
_BYTES_PER_SAMPLE = 3  # Two, and the room that a growing buffer keeps.


def decode(data: bytes, rate: int, max_seconds: int, field: str) -> Samples:
    """A file that is too long is refused before any of it is decoded."""
    samples = bytearray()
    try:
        _check_length(_stated_seconds(data, field), max_seconds, field)
        frames = _frames(data, max_seconds, field)
        # Files that were joined end to end can change their rate or their channels halfway.
        for _, alike in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            for frame in _resampled(alike, rate):
                charge(frame.samples * _BYTES_PER_SAMPLE)
                samples += memoryview(frame.planes[0])[: frame.samples * 2]
    except (av.FFmpegError, ValueError):
        raise InvalidRequestError(_NOT_AUDIO, field=field) from None
    if not samples:
        raise InvalidRequestError("has no sound in it", field=field)
    return np.frombuffer(samples, np.int16)


def _packets(data: bytes, field: str) -> Iterator[Any]:
    with av.open(BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
        if not file.streams.audio:
            raise InvalidRequestError("has no audio track", field=field)
        for packet in file.demux(file.streams.audio[0]):
            stop_if_abandoned()
            yield packet


def _seconds_of(packet: Any) -> float:
    unit = packet.time_base
    return float(packet.duration * unit.numerator / unit.denominator) if packet.duration else 0


def _stated_seconds(data: bytes, field: str) -> float:
    """A header's length may be missing or a guess, but the packets are quick to count."""
    return sum(map(_seconds_of, _packets(data, field)))


def _frames(data: bytes, max_seconds: int, field: str) -> Iterator[Any]:
    seconds = damaged = 0.0
    for packet in _packets(data, field):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (damaged := damaged + (_seconds_of(packet) or 0.02)) > _MOST_DAMAGED_SECONDS:
                problem = f"is damaged at about {seconds:.0f} seconds"
                raise InvalidRequestError(problem, field=field) from None
            continue
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            _check_length(seconds, max_seconds, field)
            yield frame


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    resampler = av.AudioResampler("s16", "mono", rate)
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _check_length(seconds: float, limit: int, field: str) -> None:
    if seconds > limit + 1:  # Encoders pad the last packet.
        problem = f"has {seconds:.0f} seconds or more, and the limit is {limit}"
        raise TooLargeError(problem, field=field, numbers={"value": int(seconds), "limit": limit})
