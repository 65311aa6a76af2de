"""An audio file as mono samples."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire_server.audio.clips import Samples
from tokenwire_server.audio.mixing import mixed, mono_frame
from tokenwire_server.audio.packets import MOST_DAMAGED_SECONDS, damaged, packets, seconds_of
from tokenwire_server.work import charge

_NOT_AUDIO = "is not a WAV, MP3, M4A, OGG, FLAC or WebM file, or its header is damaged"
_LONGEST_UNFILLED_GAP = 0.2  # Seconds. A recorder's clock is not exact.
_HIGHEST_RATE = 768_000  # The resampler's filter grows with the rate that a header states.
_SILENCE_RATE = 16_000
_BYTES_PER_SAMPLE = 3  # Two, and the room that a growing buffer keeps.


def decode(data: bytes, rate: int, max_seconds: int, field: str) -> Samples:
    """A file that is too long is refused before any of it is decoded."""
    samples = bytearray()
    try:
        _check_length(_stated_seconds(data, field), max_seconds, field)
        frames = _with_gaps_filled(_frames(data, field), max_seconds, field)
        # Files that were joined end to end can change their rate or their channels halfway.
        for _, alike in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            for frame in mixed(alike, rate):
                charge(frame.samples * _BYTES_PER_SAMPLE)
                samples += memoryview(frame.planes[0])[: frame.samples * 2]
    except (av.FFmpegError, ValueError):
        raise InvalidRequestError(_NOT_AUDIO, field=field) from None
    if not samples:
        raise InvalidRequestError("has no sound in it", field=field)
    return np.frombuffer(samples, np.int16)


def _stated_seconds(data: bytes, field: str) -> float:
    """A header's length may be missing or a guess, but the packets are quick to count."""
    return sum(map(seconds_of, packets(data, field)))


def _frames(data: bytes, field: str) -> Iterator[Any]:
    seconds = lost = 0.0
    for packet in packets(data, field):
        try:
            frames = packet.decode()
        except (av.InvalidDataError, av.error.UndefinedError):
            if (lost := lost + (seconds_of(packet) or 0.02)) > MOST_DAMAGED_SECONDS:
                raise damaged(seconds, field) from None
            continue
        for frame in frames:
            if not 0 < frame.sample_rate <= _HIGHEST_RATE:
                problem = f"has a rate of {frame.sample_rate} Hz, and the limit is {_HIGHEST_RATE}"
                raise InvalidRequestError(problem, field=field, numbers={"limit": _HIGHEST_RATE})
            seconds += frame.samples / frame.sample_rate
            yield frame


def _with_gaps_filled(frames: Iterator[Any], max_seconds: int, field: str) -> Iterator[Any]:
    """A call's recording has no packets for its pauses. Silence keeps the later times right."""
    seconds, origin = 0.0, float("inf")
    for frame in frames:
        if frame.time is not None:
            origin = min(origin, frame.time - seconds)  # In joined files, the times start anew.
            if (gap := frame.time - origin - seconds) > _LONGEST_UNFILLED_GAP:
                _check_length(seconds := seconds + gap, max_seconds, field)
                for start in range(0, count := round(gap * _SILENCE_RATE), _SILENCE_RATE):
                    silence = np.zeros(min(count - start, _SILENCE_RATE), np.int16)
                    yield mono_frame(silence, _SILENCE_RATE)
        _check_length(seconds := seconds + frame.samples / frame.sample_rate, max_seconds, field)
        yield frame


def _check_length(seconds: float, limit: int, field: str) -> None:
    if seconds > limit + 1:  # Encoders pad the last packet.
        problem = f"has {seconds:.0f} seconds or more, and the limit is {limit}"
        raise TooLargeError(problem, field=field, numbers={"value": int(seconds), "limit": limit})
