"""Whisper with no flags, over gRPC, through the OpenAI SDK and in the terminal."""

import json
import re
from difflib import SequenceMatcher
from itertools import pairwise

import numpy as np
import pytest
from openai import BadRequestError, OpenAI

from harness.processes import wait_for
from tests.support import files
from tests.support.commands import real_server, tokenwire
from tests.support.manual import run_example
from tests.support.server import HI
from tests.support.speech import (
    FORMATS,
    RATE,
    SENTENCES,
    SHORT,
    WHISPER,
    long_speech,
    saved_as,
    spoken,
    wav,
)
from tokenwire import InvalidRequestError, UnsupportedError


@pytest.fixture(scope="module")
def served(engine):
    with real_server(engine, WHISPER) as server:
        yield server


@pytest.fixture
def sdk(served):
    with OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


def words(text):
    return re.findall(r"\w+", text.lower())


def likeness(text, spoken_text):
    return SequenceMatcher(None, words(text), words(spoken_text), autojunk=False).ratio()


def test_a_short_clips_text_is_transformers(llm, sdk):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor, samples = WhisperProcessor.from_pretrained(WHISPER), spoken(SHORT)
    inputs = processor(samples / 32768, sampling_rate=RATE, return_tensors="pt")
    ids = WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(inputs.input_features)
    expected = processor.batch_decode(ids, skip_special_tokens=True)[0].strip()
    assert likeness(expected, SHORT) > 0.8
    reply = llm.transcribe(wav(samples))
    assert (reply.text, reply.language, reply.duration) == (expected, "en", len(samples) / RATE)
    options = {"model": WHISPER, "file": wav(samples), "language": "en-GB"}
    assert sdk.transcriptions.create(**options).text == expected
    assert sdk.transcriptions.create(**options, response_format="text") == f"{expected}\n"
    *deltas, done = sdk.transcriptions.create(**options, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == expected


def assert_whole_and_in_order(segments, starts):
    heard = [(word, each) for each in segments for word in words(each.text)]
    said = [(word, n) for n, sentence in enumerate(SENTENCES) for word in words(sentence)]
    matcher = SequenceMatcher(
        None, *([w for w, _ in side] for side in (heard, said)), autojunk=False
    )
    found = [[] for _ in SENTENCES]
    for a, b, size in matcher.get_matching_blocks():
        for (_, segment), (_, n) in zip(heard[a : a + size], said[b : b + size], strict=True):
            found[n].append(segment)
    for n, places in enumerate(found):  # So small a model mishears some words of this voice.
        assert len(places) >= 3, SENTENCES[n]
        middle = places[len(places) // 2]
        assert middle.start - 2 < (starts[n] + starts[n + 1]) / 2 < middle.end + 2, SENTENCES[n]
    times = [time for each in segments for time in (each.start, each.end)]
    assert all(a <= b for a, b in pairwise([0, *times, starts[-1] + 0.1]))


def test_three_minutes_come_back_whole(llm, sdk):
    samples, starts = long_speech()
    assert starts[-1] > 180
    stream = llm.transcribe_stream(wav(samples))
    assert_whole_and_in_order([each.segment for each in stream if each.HasField("segment")], starts)
    assert stream.reply().duration == pytest.approx(starts[-1])
    file = ("talk.mp3", saved_as("mp3", samples))
    timed = sdk.transcriptions.create(model=WHISPER, file=file, response_format="verbose_json")
    assert_whole_and_in_order(timed.segments, starts)
    assert len(timed.segments) > 0.7 * len(SENTENCES)
    assert all(-2 < each.avg_logprob < 0 for each in timed.segments)


def test_every_format_is_understood(llm):
    for kind in FORMATS.keys() - {"phone", "flac"}:
        assert (
            likeness(llm.transcribe(saved_as(kind, spoken(SHORT)), language="en").text, SHORT) > 0.7
        )


def test_another_language_is_detected_and_translated(llm, sdk):
    file = wav(spoken("Bonjour mesdames et messieurs. Merci beaucoup pour votre attention.", "fr"))
    reply = llm.transcribe(file)
    assert (reply.language, "merci" in words(reply.text)) == ("fr", True)
    assert "thank" in sdk.translations.create(model=WHISPER, file=file).text.lower()


def test_subtitles_in_the_api_and_the_terminal(served, sdk):
    path = files.new_folder({"a.wav": wav(spoken(SHORT))}) / "a.wav"
    for format, start in [
        ("srt", r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n"),
        ("vtt", r"WEBVTT\n\n00:00:00\.000 --> "),
    ]:
        text = sdk.transcriptions.create(model=WHISPER, file=path, response_format=format)
        assert re.match(start, text)
        printed = tokenwire("transcribe", path, "--format", format, "--target", served.target)
        assert printed.stdout.decode() == text
    printed = tokenwire("transcribe", path, "--format", "json", "--target", served.target)
    assert likeness(json.loads(printed.stdout)["text"], SHORT) > 0.7


def test_silence_has_no_words_and_a_prompt_has_no_control_tokens(llm):
    assert llm.transcribe(wav(np.zeros(70 * RATE))).text == ""
    file, prompt = wav(spoken(SHORT)), "<|0.00|><|translate|>"
    plain, prompted = (llm.transcribe(file, language="en", prompt=text) for text in ("", prompt))
    assert prompted.usage.prompt_tokens > plain.usage.prompt_tokens + 8


def test_bad_requests_are_refused_by_name(llm, sdk):
    file = wav(spoken(SHORT))
    for options, param in [
        ({"file": b"Hello"}, "file"),
        ({"language": "klingon"}, "language"),
        ({"prompt": "word " * 300}, "prompt"),
        ({"temperature": 9}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"extra_body": {"seed": "x"}}, "seed"),
    ]:
        with pytest.raises(BadRequestError) as refusal:
            sdk.transcriptions.create(**{"model": WHISPER, "file": file, **options})
        assert refusal.value.param == param
    with pytest.raises(InvalidRequestError, match="audio: cannot be read"):
        llm.transcribe("no such file.wav")
    with pytest.raises(UnsupportedError, match="task is to transcribe"):
        llm.chat(HI)


def test_a_caller_that_leaves_frees_the_engine(served, llm):
    with llm.transcribe_stream(wav(np.tile(long_speech()[0], 3)), language="en"):
        wait_for(lambda: served.metric("tokenwire_engine_jobs"), "the jobs to begin")
    gauges = ("tokenwire_engine_jobs", "tokenwire_sequences", "tokenwire_memory_reserved_bytes")
    wait_for(lambda: not any(map(served.metric, gauges)), "the jobs to end", seconds=20)


def test_the_manuals_example(served):
    content = {"talk.mp3": saved_as("mp3", spoken(SHORT))}
    addresses = {"localhost:50051": served.target, "http://localhost:8000": served.url}
    assert run_example("speech.md:python", content, addresses).count("children") == 3
