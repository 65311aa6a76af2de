"""Audio files as people have them, and files that only claim to be audio."""

import socket
import struct
from contextlib import suppress
from functools import cache
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import files
from tests.support.pictures import png
from tests.support.speech import FORMATS, RATE, saved_as, wav
from tokenwire import InvalidRequestError, TooLargeError
from tokenwire_server.audio.clips import Clip
from tokenwire_server.audio.decoding import decode

TONE = (8000 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.int16)
SAMPLES = {kind: saved_as(kind, TONE[:4000]) for kind in FORMATS}


def noise_bytes(size):
    return Random(size).randbytes(size)


@cache
def saved_noise(kind):
    return saved_as(kind, np.random.default_rng(0).normal(0, 3000, 30 * RATE).astype(np.int16))


def decoded(data, limit=60):
    return decode(data, RATE, limit, "audio")


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_keeps_its_length_pitch_and_loudness(kind):
    samples = decoded(saved_as(kind, TONE))
    assert len(samples) / RATE == pytest.approx(2, abs=0.06)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert 0.25 < samples.std() / TONE.std() < 1.1


def test_a_wav_at_the_models_rate_is_unchanged():
    assert (decoded(wav(TONE)) == TONE).all()


def test_a_file_that_was_cut_short_or_joined_is_read_to_its_end():
    mp3 = saved_as("mp3", TONE)
    assert len(decoded(mp3[: len(mp3) // 2 + 7])) / RATE == pytest.approx(1, abs=0.1)
    assert len(decoded(mp3 + mp3)) / RATE == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("data", [b"", b"Hello", png(), wav(TONE[:0]), b"RIFF" + bytes(999)])
def test_what_is_not_audio_is_refused(data):
    with pytest.raises(InvalidRequestError, match=r"audio: (is not a WAV|has no)"):
        decoded(data)


def test_a_small_file_that_plays_for_days_is_refused():
    with pytest.raises(TooLargeError, match="has 500000 seconds or more, and the limit is 60"):
        decoded(wav(np.ones(500_000), rate=1))


def test_a_rate_that_would_take_gigabytes_to_resample_is_refused():
    with pytest.raises(InvalidRequestError, match="rate of 100000001 Hz, and the limit is 768000"):
        decoded(wav(TONE[:100], rate=100_000_001))


@pytest.mark.parametrize("channels", [2, 3, 6, 8, 9, 32])
def test_each_track_of_a_multitrack_recorder_is_heard(channels):
    for only in range(channels):
        tracks = np.outer(TONE, np.arange(channels) == only)
        assert np.abs(decoded(wav(tracks, channels=channels)) - TONE / channels).max() <= 1


@given(st.lists(st.sampled_from([1, 0.5, 0, -0.5, -0.9, -1]), min_size=1, max_size=4))
def test_an_inverted_channel_does_not_cancel_the_other(gains):
    left = np.tile(TONE, len(gains))
    right = left * np.repeat(gains, len(TONE))
    samples = decoded(wav(np.stack([left, right], axis=1), channels=2))
    upright = left * (1 + np.abs(np.repeat(gains, len(TONE)))) / 2
    assert np.abs(samples - upright).max() <= 2


def test_unrelated_channels_are_averaged():
    pair = np.random.default_rng(0).normal(0, 3000, (3 * RATE + 7, 2)).astype(np.int16)
    assert np.abs(decoded(wav(pair, channels=2)) - pair.mean(axis=1)).max() <= 1


@pytest.mark.parametrize("kind", ["mp3", "aac", "m4a", "ogg", "flac", "webm"])
@pytest.mark.parametrize("seconds", [2, 10])
@pytest.mark.parametrize("junk", [bytes, noise_bytes])
def test_a_file_that_has_lost_its_middle_is_refused(kind, seconds, junk):
    data = saved_noise(kind)
    start, size = len(data) // 3, len(data) * seconds // 30
    with pytest.raises(InvalidRequestError, match=r"is damaged at about (9|10|11) seconds"):
        decoded(data[:start] + junk(size) + data[start + size :])


def id3(body):
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def ape(body):
    start = b"APETAGEX" + struct.pack("<3I", 2000, len(body) + 32, 1)
    return start + struct.pack("<I8x", 0xA0 << 24) + body + start + struct.pack("<I8x", 1 << 31)


@given(st.sampled_from([id3, ape]), st.integers(0, 300_000), st.integers(0, 50_000))
def test_tags_with_a_cover_picture_are_neither_sound_nor_damage(tag, size, padding):
    mp3, between = SAMPLES["mp3"], tag(noise_bytes(size)) + bytes(padding)
    assert len(decoded(mp3 + between + mp3 + between)) / RATE == pytest.approx(0.5, abs=0.11)


@pytest.mark.parametrize("kind", ["mp3", "aac"])
def test_tagged_files_can_be_joined(kind):
    data = id3(noise_bytes(200_000) + bytes(50_000)) + saved_as(kind, TONE)
    assert len(decoded(data * 3)) / RATE == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize("kind", ["m4a", "ogg", "webm"])
def test_a_pause_without_packets_becomes_silence(kind):
    samples = decoded(saved_as(kind, np.tile(TONE, 3), keeps=lambda time: not 2 < time < 4))
    assert len(samples) / RATE == pytest.approx(6, abs=0.06)
    seconds = samples[: 6 * RATE - 1000].astype(float)
    loud = [seconds[int((n + 0.2) * RATE) : int((n + 0.8) * RATE)].std() > 1000 for n in range(6)]
    assert loud == [True, True, False, False, True, True]


def test_a_playlist_opens_nothing_that_it_names():
    path = files.new_folder({"a.wav": wav(TONE)}) / "a.wav"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for name in (path, f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"):
            for text in (
                f"ffconcat version 1.0\nfile '{name}'\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{name}\n#EXT-X-ENDLIST\n",
            ):
                with pytest.raises(InvalidRequestError, match="is not a WAV"):
                    decoded(text.encode())
        with pytest.raises(BlockingIOError):
            listener.accept()


@given(st.sampled_from(sorted(FORMATS)), st.integers(0, 700), st.binary(min_size=1, max_size=8))
def test_a_damaged_file_is_read_or_refused_and_nothing_else(kind, place, junk):
    data = SAMPLES[kind]
    with suppress(InvalidRequestError, TooLargeError):
        assert len(decoded(data[:place] + junk + data[place + len(junk) :])) <= 61 * RATE


@given(st.lists(st.integers(RATE, 9 * RATE), min_size=1, max_size=30))
def test_a_recording_is_cut_only_in_its_pauses_and_loses_nothing(lengths):
    parts = [
        np.append(np.resize(TONE, length) | 1, np.zeros(RATE // 2, np.int16)) for length in lengths
    ]
    whole = np.concatenate(parts)
    pieces = Clip(whole, RATE).pieces(30)
    assert (np.concatenate([piece.samples for piece in pieces]) == whole).all()
    assert all(1 < piece.seconds <= 30 for piece in pieces)
    # The last cut may have no pause to choose, since it must leave two seconds.
    assert not any(whole[piece.offset] for piece in pieces[1:-1])
