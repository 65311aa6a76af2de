"""Cuts a recording where it is quiet, into clips that the model can hear whole."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.int16]

_FULL_SCALE = 1 << 15
_SILENCE = _FULL_SCALE // 1000  # 60 dB below the loudest sound. Whisper invents words for it.
_FRAMES_PER_SECOND = 100
_PAUSE_FRAMES = 30  # Longer than the gap inside a word, and as long as one between sentences.
_SEARCHED_SHARE = 1 / 3


@dataclass(frozen=True)
class Clip:
    samples: Samples
    rate: int
    offset: int = 0
    """The number of its first sample in the whole recording."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def is_silent(self) -> bool:
        return bool(self.samples.min() > -_SILENCE and self.samples.max() < _SILENCE)

    def as_floats(self) -> NDArray[np.float32]:
        return (self.samples / np.float32(_FULL_SCALE)).astype(np.float32, copy=False)

    def cut_at(self, seconds: float) -> tuple[Self, Self]:
        count, kind = round(seconds * self.rate), type(self)
        return (
            kind(self.samples[:count], self.rate, self.offset),
            kind(self.samples[count:], self.rate, self.offset + count),
        )

    def cut_between(self, earliest: float, latest: float) -> tuple[Self, Self]:
        """Cuts in the middle of the quietest stretch, and of several such, the last."""
        size = self.rate // _FRAMES_PER_SECOND
        first, last = (int(seconds * _FRAMES_PER_SECOND) for seconds in (earliest, latest))
        frames = self.samples[first * size : last * size].astype(np.float32).reshape(-1, size)
        energy = np.convolve(np.square(frames).sum(axis=1), np.ones(_PAUSE_FRAMES), "valid")
        quietest = len(energy) - 1 - int(energy[::-1].argmin())
        return self.cut_at((first + quietest + _PAUSE_FRAMES // 2) / _FRAMES_PER_SECOND)

    def halves(self) -> tuple[Self, Self]:
        margin = self.seconds * _SEARCHED_SHARE
        return self.cut_between(margin, self.seconds - margin)

    def pieces(self, longest: float) -> list[Self]:
        """Together they are the whole clip. None is a scrap, which a model would guess at."""
        pieces, rest = [], self
        while rest.seconds > longest:
            latest = min(longest, rest.seconds - 2)
            piece, rest = rest.cut_between(longest * (1 - _SEARCHED_SHARE), latest)
            pieces.append(piece)
        return [*pieces, rest]
