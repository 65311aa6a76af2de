"""Measures a transport alone: a server that streams prepared messages at the paced core's rate."""

import asyncio
import itertools
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import uvicorn
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.paced_core import REPLY
from harness.processes import SMOLLM2
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.gateway.openai.shapes import event
from tokenwire_server.rpc import loop

_STEP_SECONDS = 0.02


class Replay:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
        stream = DecodeStream()
        texts = [stream.step(tokenizer, token_id) for token_id in tokenizer.encode(REPLY).ids]
        # None where a token completes no character.
        self._chunks = [text and ChatChunk(text=text).SerializeToString() for text in texts]
        self._events = [text and _event(choices=[{"delta": {"content": text}}]) for text in texts]
        self._step = asyncio.Event()

    async def keep_pace(self) -> None:
        clock = asyncio.get_running_loop().time
        for due in itertools.count(clock(), _STEP_SECONDS):
            await asyncio.sleep(due - clock())
            self._step.set()
            self._step.clear()

    async def over_grpc(self, request: ChatRequest, context: Any) -> None:
        tokens = request.sampling.max_tokens
        await self._play(self._chunks, tokens, context.write)
        await context.write(ChatChunk(usage=Usage(completion_tokens=tokens)).SerializeToString())

    async def over_rest(self, scope: Any, receive: Any, send: Any) -> None:
        body, message = b"", {"more_body": True}
        while message["more_body"]:
            body += (message := await receive())["body"]
        tokens = json.loads(body)["max_tokens"]
        await send({"type": "http.response.start", "status": 200})
        await self._play(self._events, tokens, send)
        usage = _event(choices=[], usage={"completion_tokens": tokens})
        await send(usage | {"more_body": False})

    async def _play(
        self, messages: list[Any], tokens: int, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        for message in itertools.islice(itertools.cycle(messages), tokens):
            await self._step.wait()
            if message:
                await send(message)


def _event(**data: object) -> dict[str, object]:
    return {"type": "http.response.body", "body": event(data), "more_body": True}


async def serve(grpc_port: int, http_port: int) -> None:
    replay = Replay()
    method: Any = grpc.unary_stream_rpc_method_handler(replay.over_grpc, ChatRequest.FromString)
    service = grpc.method_handlers_generic_handler(
        "tokenwire.v1.ChatService", {"ChatStream": method}
    )
    rpc = grpc.aio.server(handlers=[service], options=[("grpc.enable_channelz", 0)])
    rpc.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await rpc.start()
    config = uvicorn.Config(
        replay.over_rest,
        port=http_port,
        interface="asgi3",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
    )
    await asyncio.gather(replay.keep_pace(), uvicorn.Server(config).serve())


if __name__ == "__main__":
    loop.run(serve(*map(int, sys.argv[1:])))
