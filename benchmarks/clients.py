"""Load generators that are light enough to share two cores with what they measure."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpc
import msgspec

from tokenwire import AsyncClient
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.wire.messages import read_message, read_tool

Messages = list[dict[str, Any]]
Tools = Sequence[dict[str, Any]]
"""Each has a name, a description and parameters."""


@dataclass
class Result:
    started: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    """The reply's thought, text and arguments, as they came."""
    tokens: int = 0

    def add(self, text: str | None) -> None:
        if text:
            self.arrivals.append(time.monotonic())
            self.texts.append(text)


class Client(Protocol):
    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> Any: ...
    async def stream(self, request: Any) -> Result: ...
    async def close(self) -> None: ...


class RestClient:
    """Streaming chat over kept-alive HTTP/1.1 connections."""

    path = "/v1/chat/completions"

    def __init__(self, url: str, model: str, temperature: float = 0) -> None:
        self._temperature = temperature
        self._address = urlsplit(url)
        self._model = model
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> bytes:
        fields = self._fields(messages, max_tokens, tools)
        if not tools:
            del fields["tools"]
        fields |= {"model": self._model, "stream": True, "temperature": self._temperature}
        body = json.dumps(fields)
        head = f"POST {self.path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json"
        return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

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
                if (start := event.find(b"data: {")) >= 0:
                    self._read_event(msgspec.json.decode(event[start + 6 :]), result)
        await reader.readline()
        self._idle.append(connection)
        return result

    async def close(self) -> None:
        for _, writer in self._idle:
            writer.close()

    def _fields(self, messages: Messages, max_tokens: int, tools: Tools) -> dict[str, Any]:
        return {
            "messages": messages,
            "max_tokens": max_tokens,
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
        }

    def _read_event(self, data: dict[str, Any], result: Result) -> None:
        for choice in data["choices"]:
            delta = choice["delta"]
            result.add(delta.get("reasoning"))
            result.add(delta.get("content"))
            for call in delta.get("tool_calls") or ():
                result.add(call["function"].get("arguments"))
        if data.get("usage"):
            result.tokens = data["usage"]["completion_tokens"]


class ResponsesClient(RestClient):
    path = "/v1/responses"

    def _fields(self, messages: Messages, max_tokens: int, tools: Tools) -> dict[str, Any]:
        offered = [{"type": "function", **tool} for tool in tools]
        return {"input": messages, "max_output_tokens": max_tokens, "tools": offered}

    def _read_event(self, data: dict[str, Any], result: Result) -> None:
        result.add(data.get("delta"))
        if usage := data.get("response", {}).get("usage"):
            result.tokens = usage["output_tokens"]


class MessagesClient(RestClient):
    path = "/v1/messages"

    def _fields(self, messages: Messages, max_tokens: int, tools: Tools) -> dict[str, Any]:
        offered = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in tools
        ]
        return {"messages": messages, "max_tokens": max_tokens, "tools": offered}

    def _read_event(self, data: dict[str, Any], result: Result) -> None:
        delta = data.get("delta", {})
        result.add(delta.get("text") or delta.get("thinking") or delta.get("partial_json"))
        if usage := data.get("usage"):
            result.tokens = usage["output_tokens"]


class GrpcClient:
    def __init__(self, target: str, temperature: float = 0) -> None:
        self._temperature = temperature
        self._channel = grpc.aio.insecure_channel(target)
        self._call: Any = self._channel.unary_stream(
            "/tokenwire.v1.ChatService/ChatStream", None, ChatChunk.FromString
        )

    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> bytes:
        fields: Any = {
            "messages": [read_message(message, "messages") for message in messages],
            "tools": [read_tool({"function": tool}, "tools") for tool in tools],
            "sampling": {
                "max_tokens": max_tokens,
                "temperature": self._temperature,
                "ignore_eos": True,
            },
        }
        return ChatRequest(**fields).SerializeToString()

    async def stream(self, request: bytes) -> Result:
        result = Result()
        async for chunk in self._call(request):
            result.add(chunk.reasoning)
            result.add(chunk.text)
            for call in chunk.tool_calls:
                result.add(call.arguments)
        result.tokens = chunk.usage.completion_tokens
        return result

    async def close(self) -> None:
        await self._channel.close()


class MultiplexedClient:
    """The Python client on shared streams. Unlike the others, it builds each request as it goes."""

    def __init__(self, target: str, multiplex: bool = True) -> None:
        self._llm = AsyncClient(target, multiplex=multiplex)

    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> Any:
        return {
            "messages": messages,
            "tools": [read_tool({"function": tool}, "tools") for tool in tools],
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }

    async def stream(self, request: Any) -> Result:
        result = Result()
        async for chunk in self._llm.chat_stream(**request):
            result.add(chunk.reasoning)
            result.add(chunk.text)
            for call in chunk.tool_calls:
                result.add(call.arguments)
        result.tokens = chunk.usage.completion_tokens
        return result

    async def close(self) -> None:
        await self._llm.close()


class ChatManyClient(MultiplexedClient):
    async def run_all(self, requests: list[Any], concurrency: int) -> list[Result]:
        results = []
        async for reply in self._llm.chat_many(requests, concurrency=concurrency):
            if isinstance(reply, Exception):
                raise reply
            results.append(Result(texts=[reply.text], tokens=reply.usage.completion_tokens))
        return results


async def run_all(client: Client, requests: list[Any], concurrency: int) -> list[Result]:
    if isinstance(client, ChatManyClient):
        return await client.run_all(requests, concurrency)
    remaining = iter(requests)

    async def worker() -> list[Result]:
        return [await client.stream(request) for request in remaining]

    return [
        result
        for results in await asyncio.gather(*(worker() for _ in range(concurrency)))
        for result in results
    ]
