"""Speech that espeak-ng makes, saved in the formats that people have."""

import subprocess
import wave
from fractions import Fraction
from functools import cache
from io import BytesIO

import av
import numpy as np

WHISPER = "openai/whisper-tiny"
RATE = 16_000
SHORT = "The weather is cold today, and the children are playing in the house."
_PEOPLE = ("The doctor", "My brother", "Our teacher", "The president", "Her mother", "A student")
_DEEDS = (
    *("opened the window in the morning", "is going to the university today"),
    *("bought a beautiful new computer", "will travel to America next summer"),
    *("likes to listen to classical music", "finished the important project yesterday"),
    *("was waiting at the railway station", "has never seen the ocean before"),
    "wrote a long letter to the government",
)
SENTENCES = [f"{_PEOPLE[(n + n // 18) % 6]} {_DEEDS[n % 9]}." for n in range(54)]
# For each kind of file: FFmpeg's container and codec, and a rate and a layout that it often has.
FORMATS = {
    "wav": ("wav", "pcm_s24le", 44_100, "stereo"),
    "phone": ("wav", "pcm_mulaw", 8_000, "mono"),
    "mp3": ("mp3", "libmp3lame", 44_100, "stereo"),
    "m4a": ("ipod", "aac", 48_000, "stereo"),
    "aac": ("adts", "aac", 44_100, "stereo"),
    "ogg": ("ogg", "libopus", 48_000, "mono"),
    "flac": ("flac", "flac", 96_000, "5.1"),
    "webm": ("webm", "libopus", 48_000, "stereo"),
}


@cache
def spoken(text, voice="en-us"):
    """Mono samples at RATE, resampled by NumPy alone."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "145", text]
    with wave.open(BytesIO(subprocess.check_output(command))) as file:
        samples, rate = np.frombuffer(file.readframes(1 << 28), np.int16), file.getframerate()
    count = len(samples) * RATE // rate
    return (np.fft.irfft(np.fft.rfft(samples), count) * 0.9 * count / len(samples)).astype(np.int16)


def long_speech():
    """Three minutes of SENTENCES, and the second at which each begins."""
    parts = [np.append(spoken(text), np.zeros(RATE // 3, np.int16)) for text in SENTENCES]
    return np.concatenate(parts), np.cumsum([0, *map(len, parts)]) / RATE


def wav(samples, rate=RATE, channels=1):
    with wave.open(data := BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype(np.int16).tobytes())
    return data.getvalue()


def saved_as(kind, samples, keeps=lambda time: True):
    """`keeps` says by its time whether a packet is written."""
    container, codec, rate, layout = FORMATS[kind]
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
    with av.open(data := BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        packets = *stream.encode(frame), *stream.encode(None)
        file.mux([each for each in packets if keeps((each.pts or 0) * each.time_base)])
    return data.getvalue()
