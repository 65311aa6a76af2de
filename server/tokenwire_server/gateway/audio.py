"""OpenAI's routes for speech to text."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.audio_pb2 import Segment, TranscribeChunk, TranscribeRequest, TranscribeResponse
from tokenwire.wire.fields import Fields, as_integer
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.translate import subtitles

_Value = TypeVar("_Value")
_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_READ = {
    *("file", "model", "language", "prompt", "temperature", "seed", "priority", "stream"),
    *("response_format", "timestamp_granularities", "to_language"),
}
_NAMES = {"audio": "file", "translate": "model"}
_PLAIN_TEXT = b"text/plain; charset=utf-8"


class AudioApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        post = partial(
            Route, send_error=send_error, methods=("POST",), has_body=True, takes_form=True
        )
        return {
            "/v1/audio/transcriptions": post(partial(self._transcribe, translate=False)),
            "/v1/audio/translations": post(partial(self._transcribe, translate=True)),
        }

    async def _transcribe(self, exchange: Exchange, translate: bool) -> None:
        form = exchange.body
        if (format := _text(form, "response_format") or "json") not in _FORMATS:
            problem = f"must be one of {', '.join(_FORMATS)}, not {format[:40]!r}"
            raise InvalidRequestError(problem, field="response_format")
        request = _request(form, translate, timestamps=format not in ("json", "text"))
        exchange.ignored.add_others(form, _READ)
        exchange.name_in_body = lambda field: _NAMES.get(field, field)
        if _value(form, "stream", _boolean, "true or false"):
            if request.timestamps:
                raise UnsupportedError("needs response_format json or text", field="stream")
            await self._stream(exchange, request)
            return
        response = await self._backend.transcribe(request, exchange.caller)
        if format == "json":
            await exchange.respond_json({"text": response.text, "usage": _usage(response.duration)})
        elif format == "verbose_json":
            await exchange.respond_with(partial(_verbose, request), response)
        elif format == "text":
            await exchange.respond(200, f"{response.text}\n".encode(), _PLAIN_TEXT)
        else:
            kind = b"text/vtt; charset=utf-8" if format == "vtt" else _PLAIN_TEXT
            await exchange.respond(
                200, "".join(subtitles.cues(response.segments, format)).encode(), kind
            )

    async def _stream(self, exchange: Exchange, request: TranscribeRequest) -> None:
        """A whole transcript is small, so no event waits for its reader."""
        texts: list[str] = []

        def add_event(kind: str, **fields: object) -> None:
            event = {"type": f"transcript.text.{kind}", **fields}
            exchange.add_to_stream(b"data: %b\n\n" % msgspec.json.encode(event))

        async def send(chunk: TranscribeChunk) -> None:
            if not exchange.status:
                await exchange.begin_stream()
            if chunk.HasField("segment"):
                texts.append(chunk.segment.text if texts else chunk.segment.text.lstrip())
                add_event("delta", delta=texts[-1])
            else:
                add_event("done", text="".join(texts))

        await self._backend.transcribe_stream(request, exchange.caller, send)
        await exchange.end_stream(b"data: [DONE]\n\n")


def _request(form: Fields, translate: bool, timestamps: bool) -> TranscribeRequest:
    granularities = form.data.get("timestamp_granularities") or []
    if granularities not in ([], [b"segment"], b"segment"):
        problem = "may have only 'segment': words are not timed"
        raise UnsupportedError(problem, field="timestamp_granularities")
    if _text(form, "to_language") not in ("", "en" * translate):
        raise UnsupportedError("Whisper translates only into English", field="to_language")
    return TranscribeRequest(
        audio=_bytes(form.require("file"), "file"),
        model=_text(form, "model"),
        language=_text(form, "language"),
        prompt=_text(form, "prompt"),
        translate=translate,
        timestamps=timestamps,
        temperature=_value(form, "temperature", float, "a number"),
        seed=_value(form, "seed", lambda text: as_integer(int(text), "seed", 64), "an integer"),
        priority=_value(
            form, "priority", lambda text: as_integer(int(text), "priority"), "an integer"
        ),
    )


def _bytes(form: Fields, key: str) -> bytes:
    if not isinstance(value := form.data.get(key, b""), bytes):
        raise InvalidRequestError("must not be a list", field=key)
    return value


def _text(form: Fields, key: str) -> str:
    try:
        return _bytes(form, key).decode()
    except UnicodeDecodeError:
        raise InvalidRequestError("is not UTF-8", field=key) from None


def _value(form: Fields, key: str, read: Callable[[str], _Value], kind: str) -> _Value | None:
    try:
        return read(text) if (text := _text(form, key)) else None
    except ValueError:
        raise InvalidRequestError(f"must be {kind}, not {text[:40]!r}", field=key) from None


def _boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _usage(seconds: float) -> Json:
    return {"type": "duration", "seconds": math.ceil(seconds)}


def _verbose(request: TranscribeRequest, response: TranscribeResponse) -> Json:
    def described(index: int, segment: Segment) -> Json:
        text = segment.text.encode()
        return {
            "id": index,
            "seek": 0,
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids[:],
            "temperature": request.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": None,
        }

    return {
        "task": "translate" if request.translate else "transcribe",
        "language": response.language,
        "duration": response.duration,
        "text": response.text,
        "segments": [described(*item) for item in enumerate(response.segments)],
        "usage": _usage(response.duration),
    }
