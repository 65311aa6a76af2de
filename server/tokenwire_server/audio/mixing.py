"""Mixes a recording's channels into one, at the model's rate, so that none of them is lost."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import av
import numpy as np


def mixed(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Takes frames that are alike in rate, layout and format, and gives 16-bit mono frames."""
    first = next(frames)
    layout, frames = first.layout, chain([first], frames)
    if layout.nb_channels == 2:
        seconds = _converted(frames, av.AudioResampler("s16p", rate=rate, frame_size=rate))
        return map(_mixed_pair, seconds)
    # FFmpeg names a layout by its count if the channels are not said to be speakers. It would
    # guess a speaker for each track, and drop the fourth as the bass.
    if layout.nb_channels > 2 and layout.name.endswith(" channels"):
        frames = map(_averaged, _converted(frames, av.AudioResampler("flt")))
    return _converted(frames, av.AudioResampler("s16", "mono", rate))


def mono_frame(samples: Any, rate: int) -> Any:
    """The samples are 16-bit integers, or floats from -1 to 1."""
    kind = "s16" if samples.dtype == np.int16 else "flt"
    frame = av.AudioFrame.from_ndarray(samples[None], kind, "mono")
    frame.sample_rate = rate
    return frame


def _mixed_pair(frame: Any) -> Any:
    """A miswired cable inverts one channel, and the sum of the two is then nearly silent.

    Each second is judged by itself, since an edited recording may be inverted only in part.
    """
    left, right = frame.to_ndarray().astype(np.float32) / 2
    total, difference = left + right, left - right
    is_inverted = np.square(difference).sum() > 4 * np.square(total).sum()
    return mono_frame((difference if is_inverted else total).astype(np.int16), frame.sample_rate)


def _averaged(frame: Any) -> Any:
    tracks = frame.to_ndarray().reshape(frame.samples, -1)
    return mono_frame(tracks.mean(axis=1), frame.sample_rate)


def _converted(frames: Iterator[Any], resampler: Any) -> Iterator[Any]:
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)
