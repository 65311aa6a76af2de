"""vLLM's route for trainers, with ids in and ids out."""

import base64
import time
from contextlib import suppress
from functools import partial
from typing import Any

from cachetools import TTLCache
from google.protobuf.message import DecodeError

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionRequest, CompletionResponse
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire.v1.model_pb2 import GetModelRequest
from tokenwire.wire import requests
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.images import from_base64
from tokenwire_server.chat.capability import Capability
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.event_stream import stream
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai import shapes
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.openai.requests import SAMPLING_FIELDS, UNSUPPORTED, streaming
from tokenwire_server.gateway.translate.extensions import kv_transfer_params
from tokenwire_server.gateway.vllm.render import ONLY_IN_CHATS
from tokenwire_server.service.reply_parts import ReplyPart

_PASSED_ON = ("model", "cache_salt", "priority", "kv_transfer_params")
_UNSUPPORTED = {
    **dict.fromkeys(("content_parts", "mm_processor_kwargs", "ec_transfer_params")),
    "output_mode": "tokens",
}
_READ = {
    *(*_PASSED_ON, *_UNSUPPORTED, "token_ids", "features", "sampling_params"),
    *("request_id", "stream", "stream_options", "return_token_ids", "session_id"),
}
_UNSUPPORTED_IN_PARAMS = {
    **UNSUPPORTED,
    **{key: idle[-1] for key, idle in ONLY_IN_CHATS.items()},
    "extra_args": None,
    "routed_experts_prompt_start": 0,
}
_READ_IN_PARAMS = {
    *(*SAMPLING_FIELDS, *_UNSUPPORTED_IN_PARAMS, "prompt_logprobs", "structured_outputs"),
    *("output_kind", "detokenize"),  # Neither changes the ids.
}
_NAMES = {
    "prompts[0].images": "features.kwargs_data.image",
    "prompts[0].token_ids": "token_ids",
    "prompts[0]": "token_ids",
    "sampling.": "sampling_params.",
    "output_format": "sampling_params.structured_outputs",
    "prompt_logprobs": "sampling_params.prompt_logprobs",
}


class GenerateApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._capabilities: TTLCache[None, set[str]] = TTLCache(1, ttl=5)

    def routes(self) -> Routes:
        route = Route(self._generate, send_error, ("POST",), has_body=True, generates=True)
        return {"/inference/v1/generate": route}

    async def _generate(self, exchange: Exchange) -> None:
        body, backend = exchange.body, self._backend
        mode = streaming(body, exchange.ignored)
        exchange.name_in_body = partial(_name_in_body, body)
        request = await exchange.translate(partial(_request, body, exchange.ignored))
        # As in vLLM, a server that records these returns them unasked.
        offered, sampling = await self._offered(exchange), request.sampling
        sampling.return_sampling_mask |= Capability.SAMPLING_MASK in offered
        sampling.return_routed_experts |= Capability.ROUTED_EXPERTS in offered and not sampling.stop
        writer = _Writer(request, body.string("request_id") or exchange.caller.request_id)
        if mode.on:
            generate = partial(backend.complete_stream, request, exchange.caller)
            await stream(exchange, generate, writer.events)
            await exchange.end_stream(b"data: [DONE]\n\n")
        else:
            response = await backend.complete(request, exchange.caller)
            await exchange.respond_with(writer.reply, response)

    async def _offered(self, exchange: Exchange) -> set[str]:
        if (names := self._capabilities.get(None)) is None:
            model = await self._backend.get_model(GetModelRequest(), exchange.caller)
            names = {each.name for each in model.capabilities if each.supported}
            self._capabilities[None] = names
        return names


def _request(body: Fields, ignored: Ignored) -> CompletionRequest:
    params = body.object("sampling_params")
    refuse_unsupported(body, _UNSUPPORTED)
    refuse_unsupported(params, _UNSUPPORTED_IN_PARAMS)
    ignored.add_others(body, _READ)
    ignored.add_others(params, _READ_IN_PARAMS)
    fields = {key: value for key, value in params.data.items() if key in _READ_IN_PARAMS}
    fields |= {key: body.data.get(key) for key in _PASSED_ON}
    request = requests.completion_request(
        Fields({**fields, "prompt": [], "return_token_ids": True})
    )
    request.return_running_usage = bool(
        body.object("stream_options").boolean("continuous_usage_stats")
    )
    if not (ids := body.require("token_ids").token_ids("token_ids")):
        raise InvalidRequestError("must not be empty", field="token_ids")
    features = body.object("features")
    files = features.require("kwargs_data").object("kwargs_data") if features.data else features
    refuse_unsupported(files, dict.fromkeys(("audio", "video")))
    request.prompts.add(token_ids=ids, images=[_image(*item) for item in files.items("image")])
    return request


def _image(packed: object, field: str) -> ContentPart:
    with suppress(DecodeError):
        part = ContentPart.FromString(from_base64(as_string(packed, field).encode(), field))
        if part.image:
            return part
    raise InvalidRequestError("must be as this server's render route gave it", field=field)


def _name_in_body(body: Fields, field: str) -> str:
    for ours, theirs in _NAMES.items():
        if field.startswith(ours):
            return theirs if ours == "output_format" else theirs + field.removeprefix(ours)
    is_a_param = field.partition("[")[0].partition(".")[0] in _READ_IN_PARAMS - _READ
    return f"sampling_params.{field}" if is_a_param else field


class _Writer:
    def __init__(self, request: CompletionRequest, request_id: str) -> None:
        self._sampling = request.sampling
        self._envelope = {"request_id": request_id, "output_mode": "tokens"}

    def reply(self, response: CompletionResponse) -> Json:
        return {
            **self._envelope,
            "model": response.model,
            "created": int(time.time()),
            "choices": [self._choice(choice) for choice in response.choices],
            "usage": shapes.usage(response.usage),
            **_prompt_scores(response.choices[0]),
            **shapes.weights_version(response),
            **kv_transfer_params(response),
        }

    def events(self, part: ReplyPart[CompletionChunk]) -> bytes:
        chunk = part.details or CompletionChunk()
        chunk.index = part.index
        usage = {"usage": shapes.usage(chunk.usage)} if chunk.HasField("usage") else {}
        more = _prompt_scores(chunk) | shapes.weights_version(chunk) | kv_transfer_params(chunk)
        more |= shapes.running_usage(chunk) | usage
        return shapes.event({**self._envelope, "choices": [self._choice(chunk)], **more})

    def _choice(self, source: Any) -> Json:
        sampling, tokens = self._sampling, source.logprobs
        wants_scores = sampling.HasField("logprobs") or sampling.logprob_token_ids
        is_ranked = not sampling.logprob_token_ids
        scores = json_array(tokens, partial(_scored, is_ranked)) if wants_scores else None
        masks = json_array(tokens, lambda token: token.sampling_mask[:])
        return {
            "index": source.index,
            "token_ids": json_array(source.token_ids),
            "logprobs": None if scores is None else {"content": scores},
            "sampling_mask": masks if sampling.return_sampling_mask else None,
            "routed_experts": base64.b64encode(source.routed_experts).decode() or None,
            **shapes.ending(source),
        }


def _prompt_scores(source: Any) -> Json:
    scores = source.prompt_logprobs
    return {"prompt_logprobs": shapes.prompt_logprobs(scores)} if scores else {}


def _scored(is_ranked: bool, token: TokenLogprob) -> Json:
    def entry(each: TokenLogprob, rank: int) -> Json:
        return {"token_id": each.token_id, "logprob": shapes.logprob(each), "rank": rank or None}

    top = [entry(other, rank * is_ranked) for rank, other in enumerate(token.top, 1)]
    return entry(token, token.rank) | {"top_logprobs": top}
