"""The handlers of OpenAI's routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.conversation_pb2 import Message
from tokenwire.v1.model_pb2 import GetModelRequest, ListModelsRequest, Model
from tokenwire.v1.tokenizer_pb2 import TokenizeChatResponse, TokenizeRequest, TokenizeResponse
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.event_stream import stream
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai import chat, mistral, requests
from tokenwire_server.gateway.openai.completions import CompletionWriter
from tokenwire_server.gateway.openai.errors import name_in_body, send_error

_MODEL_PREFIX = "/v1/models/"
_Request = TypeVar("_Request")
_DONE = b"data: [DONE]\n\n"


class OpenAiApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._created = int(time.time())

    def routes(self) -> Routes:
        post = partial(Route, send_error=send_error, methods=("POST",), has_body=True)
        return {
            "/v1/chat/completions": post(self._chat, generates=True),
            "/v1/completions": post(self._complete, generates=True),
            "/v1/fim/completions": post(self._fill_in_the_middle),
            "/v1/models": Route(self._models, send_error),
            _MODEL_PREFIX: Route(self._model, send_error),
            "/tokenize": post(self._tokenize),
            "/detokenize": post(self._detokenize),
            "/tokenizer_info": Route(self._tokenizer_info, send_error),
        }

    async def _chat(self, exchange: Exchange) -> None:
        body, backend = exchange.body, self._backend
        streaming = requests.streaming(body, exchange.ignored)
        request = await read_request(exchange, requests.chat)
        last = request.messages[-1] if requests.prefix(body) else Message()
        style = chat.Style(
            shows_reasoning=body.boolean("include_reasoning") is not False,
            prefix=last.content + "\n".join(part.text for part in last.parts),
            spells_ids=bool(body.boolean("return_tokens_as_token_ids")),
            is_mistrals=mistral.is_its_sdk(exchange.header("user-agent")),
        )
        if streaming.on:
            writer = chat.EventWriter(streaming.include_usage, style)
            await stream(
                exchange, partial(backend.chat_stream, request, exchange.caller), writer.events
            )
            await exchange.end_stream(_DONE)
        else:
            response = await backend.chat(request, exchange.caller)
            exchange.note_ignored(response.ignored)
            await exchange.respond_with(partial(chat.reply, style=style), response)

    async def _complete(self, exchange: Exchange) -> None:
        streaming = requests.streaming(exchange.body, exchange.ignored)
        request = await read_request(exchange, requests.completion)
        writer = CompletionWriter(request, exchange.body, streaming.include_usage)
        await self._send_completion(exchange, request, streaming.on, writer)

    async def _fill_in_the_middle(self, exchange: Exchange) -> None:
        streaming = requests.streaming(exchange.body, exchange.ignored)
        request = await read_request(exchange, requests.fill_in_the_middle)
        await self._send_completion(exchange, request, streaming.on, mistral.InfillWriter())

    async def _send_completion(
        self,
        exchange: Exchange,
        request: CompletionRequest,
        streams: bool,
        writer: CompletionWriter | mistral.InfillWriter,
    ) -> None:
        if streams:
            generate = partial(self._backend.complete_stream, request, exchange.caller)
            await stream(exchange, generate, writer.events)
            await exchange.end_stream(_DONE)
        else:
            response = await self._backend.complete(request, exchange.caller)
            await exchange.respond_with(writer.reply, response)

    async def _tokenize(self, exchange: Exchange) -> None:
        request = await read_request(exchange, requests.tokenize)
        response: TokenizeResponse | TokenizeChatResponse
        if isinstance(request, TokenizeRequest):
            response = await self._backend.tokenize(request, exchange.caller)
        else:
            response = await self._backend.tokenize_chat(request, exchange.caller)
            exchange.note_ignored(response.ignored)
        await exchange.respond_with(partial(_tokens, request.return_spellings), response)

    async def _detokenize(self, exchange: Exchange) -> None:
        request = await read_request(exchange, requests.detokenize)
        response = await self._backend.detokenize(request, exchange.caller)
        await exchange.respond_with(lambda decoded: {"prompt": decoded.texts[0]}, response)

    async def _tokenizer_info(self, exchange: Exchange) -> None:
        request = GetModelRequest(return_tokenizer_config=True)
        model = await self._backend.get_model(request, exchange.caller)
        await exchange.respond(200, model.tokenizer.config.encode())

    async def _models(self, exchange: Exchange) -> None:
        model = await self._backend.get_model(GetModelRequest(), exchange.caller)
        listed = await self._backend.list_models(ListModelsRequest(), exchange.caller)
        cards = [self._card(model, entry.name, entry.parent) for entry in listed.models]
        await exchange.respond_json({"object": "list", "data": cards})

    async def _model(self, exchange: Exchange) -> None:
        name = exchange.path.removeprefix(_MODEL_PREFIX)
        model = await self._backend.get_model(GetModelRequest(model=name), exchange.caller)
        await exchange.respond_json(self._card(model, name, model.parent))

    def _card(self, model: Model, name: str, parent: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenwire",
            "parent": parent or None,
            "max_model_len": model.context_length or None,
            **mistral.card(model),
        }


def _tokens(with_spellings: bool, response: TokenizeResponse | TokenizeChatResponse) -> Json:
    if isinstance(response, TokenizeResponse):
        result, more = response.results[0], {}
    else:
        result, more = response.result, chat.token_reuse(response)
    if result.message_spans:
        more["assistant_tokens_mask"] = json_array(result.assistant_mask, int)
        more["message_spans"] = [[span.start, span.end] for span in result.message_spans]
    return {
        "count": result.count,
        "max_model_len": response.context_length or None,
        "tokens": json_array(result.token_ids),
        "token_strs": json_array(result.spellings) if with_spellings else None,
        **more,
    }


async def read_request(
    exchange: Exchange, reader: Callable[[Fields, Ignored], _Request]
) -> _Request:
    request = await exchange.translate(partial(reader, exchange.body, exchange.ignored))
    exchange.name_in_body = partial(name_in_body, exchange.body)
    return request
