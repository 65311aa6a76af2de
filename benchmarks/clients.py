"""Load generators that are light enough to share two cores with what they measure."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpc
import msgspec

from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.wire.messages import read_message

Messages = list[dict[str, Any]]


@dataclass
class Result:
    started: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    tokens: int = 0

    def add(self, text: str | None) -> None:
        if text:
            self.arrivals.append(time.monotonic())
            self.texts.append(text)


class Client(Protocol):
    def prepare(self, messages: Messages, max_tokens: int) -> bytes: ...
    async def stream(self, request: bytes) -> Result: ...
    async def close(self) -> None: ...


class RestClient:
    """Streaming chat over kept-alive HTTP/1.1 connections."""

    def __init__(self, url: str, model: str) -> None:
        self._address = urlsplit(url)
        self._model = model
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def prepare(self, messages: Messages, max_tokens: int) -> bytes:
        options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        fields = {"model": self._model, "messages": messages, "max_tokens": max_tokens}
        body = json.dumps({**fields, **options, "ignore_eos": True}).encode()
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json"
        return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body

    async def stream(self, request: bytes) -> Result:
        result, address = Result(), self._address
        connection = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection(address.hostname, address.port)
        )
        reader, writer = connection
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if b" 200 " not in head[:15]:
            raise RuntimeError(head + await reader.read(1000))
        pending = b""
        while size := int(await reader.readline(), 16):
            *events, pending = (pending + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    _read_event(msgspec.json.decode(event[6:]), result)
        await reader.readline()
        self._idle.append(connection)
        return result

    async def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


def _read_event(data: dict[str, Any], result: Result) -> None:
    for choice in data["choices"]:
        result.add(choice["delta"].get("content"))
    if data.get("usage"):
        result.tokens = data["usage"]["completion_tokens"]


class GrpcClient:
    def __init__(self, target: str) -> None:
        self._channel = grpc.aio.insecure_channel(target)
        self._call: Any = self._channel.unary_stream(
            "/tokenwire.v1.ChatService/ChatStream", None, ChatChunk.FromString
        )

    def prepare(self, messages: Messages, max_tokens: int) -> bytes:
        fields: Any = {
            "messages": [read_message(message, "messages") for message in messages],
            "sampling": {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True},
        }
        return ChatRequest(**fields).SerializeToString()

    async def stream(self, request: bytes) -> Result:
        result = Result()
        async for chunk in self._call(request):
            result.add(chunk.text)
        result.tokens = chunk.usage.completion_tokens
        return result

    async def close(self) -> None:
        await self._channel.close()


async def run_all(client: Client, requests: list[bytes], concurrency: int) -> list[Result]:
    remaining = iter(requests)

    async def worker() -> list[Result]:
        return [await client.stream(request) for request in remaining]

    return [
        result
        for results in await asyncio.gather(*(worker() for _ in range(concurrency)))
        for result in results
    ]
