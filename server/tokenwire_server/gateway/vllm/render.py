"""vLLM's routes that show a request's prompt, by which routers find the replica that has it."""

import base64
from functools import partial

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.conversation_pb2 import ContentPart
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire.v1.tokenizer_pb2 import RenderedPrompt, RenderResponse
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai import chat, requests
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.openai.routes import read_request

ONLY_IN_CHATS = {"thinking_token_budget": (None, -1), "tool_choice": (None, "auto", "none")}
"""Fields that need a reply to be read, each with the values that leave its ids alone."""


class RenderApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        post = partial(
            Route, send_error=send_error, methods=("POST",), has_body=True, keyless_as="render"
        )
        return {
            "/v1/chat/completions/render": post(self._chat),
            "/v1/completions/render": post(self._complete),
        }

    async def _chat(self, exchange: Exchange) -> None:
        def write(response: RenderResponse) -> Json:
            (prompt,) = response.prompts
            more = {"features": _features(prompt, request), **chat.token_reuse(response)}
            return _rendered(exchange, request, prompt) | more

        request = await read_request(exchange, requests.chat)
        await exchange.respond_with(
            write, await self._backend.render_chat(request, exchange.caller)
        )

    async def _complete(self, exchange: Exchange) -> None:
        def write(response: RenderResponse) -> list[Json]:
            return [_rendered(exchange, request, prompt) for prompt in response.prompts]

        request = await read_request(exchange, requests.completion)
        response = await self._backend.render_completion(request, exchange.caller)
        await exchange.respond_with(write, response)


def _rendered(
    exchange: Exchange, request: ChatRequest | CompletionRequest, prompt: RenderedPrompt
) -> Json:
    """It is a body for /inference/v1/generate."""
    body = exchange.body.data
    sampling = {
        field.name: value if isinstance(value, int | float) else body[field.name]
        for field, value in request.sampling.ListFields()
    }
    sampling |= _structured_outputs(request.output_format)
    # That route cannot honour these, and refuses them. A router wants the ids all the same.
    sampling |= {key: body[key] for key, idle in ONLY_IN_CHATS.items() if body.get(key) not in idle}
    return {
        "request_id": exchange.caller.request_id,
        "model": request.model or None,
        "token_ids": json_array(prompt.token_ids),
        "features": None,
        "sampling_params": sampling,
        "stream": bool(body.get("stream")),
        "cache_salt": body.get("cache_salt"),
        "priority": request.priority,
    }


def _structured_outputs(shape: OutputFormat) -> Json:
    for field, value in shape.ListFields():
        given = value.options[:] if field.name == "choice" else value
        return {"structured_outputs": {field.name.removesuffix("_schema"): given}}
    return {}


def _features(prompt: RenderedPrompt, request: ChatRequest) -> Json | None:
    """Where vLLM has an image's tensors, this has its ContentPart. Callers pass it on unread."""
    if not (images := prompt.images):
        return None
    parts = (request.messages[each.message_index].parts[each.part_index] for each in images)
    places = [{"offset": each.offset, "length": each.length} for each in images]
    return {
        "mm_hashes": {"image": [each.key for each in images]},
        "mm_placeholders": {"image": places},
        "kwargs_data": {"image": list(map(_packed, parts))},
    }


def _packed(part: ContentPart) -> str | None:
    return base64.b64encode(part.SerializeToString()).decode() if part.image else None
