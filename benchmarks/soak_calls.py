"""The kinds of call that the soak makes."""

import asyncio
import json
from contextlib import suppress
from functools import cache
from io import BytesIO

import grpc
import httpx
from PIL import Image

from benchmarks import texts
from benchmarks.loads import PLAIN
from tokenwire import AsyncClient, DeadlineExceededError, InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import Message
from tokenwire.v1.generation_pb2 import SamplingParams

_CHAT = "/v1/chat/completions"
_expected = cache(PLAIN.expected_text)


@cache
def _picture(shade: int) -> bytes:
    Image.new("L", (300, 100), shade).save(file := BytesIO(), "PNG")
    return file.getvalue()


class SoakCall:
    """Each method makes one kind of call, and returns whether the outcome was right."""

    def __init__(self, llm: AsyncClient, http: httpx.AsyncClient, number: int) -> None:
        self._llm, self._http, self._number = llm, http, number
        self._tokens = 1 + number % 12
        self._messages = texts.history(number // 4, 2, 2000) + texts.question(number)
        self._body = {"messages": self._messages, "max_tokens": self._tokens}
        self._text = _expected(self._tokens)

    async def grpc_stream(self) -> bool:
        reply = await self._llm.chat_stream(self._messages, max_tokens=self._tokens, n=2).reply()
        return [choice.message.content for choice in reply.response.choices] == [self._text] * 2

    async def grpc_chat(self) -> bool:
        return (await self._llm.chat(self._messages, max_tokens=self._tokens)).text == self._text

    async def rest_stream(self) -> bool:
        response = await self._http.post(_CHAT, json=self._body | {"stream": True})
        *events, done, _ = (part.removeprefix("data: ") for part in response.text.split("\n\n"))
        deltas = (json.loads(event)["choices"][0]["delta"] for event in events)
        return (
            done == "[DONE]" and "".join(delta.get("content", "") for delta in deltas) == self._text
        )

    async def rest_chat(self) -> bool:
        reply = (await self._http.post(_CHAT, json=self._body)).json()
        return bool(reply["choices"][0]["message"]["content"] == self._text)

    async def complete(self) -> bool:
        return (await self._llm.complete("Go on.", max_tokens=self._tokens)).text == self._text

    async def round_trip(self) -> bool:
        text: str = self._messages[0]["content"]
        return await self._llm.detokenize((await self._llm.tokenize(text)).token_ids) == text

    async def grpc_cancel(self) -> bool:
        async with self._llm.chat_stream(self._messages) as stream:
            return self._text.startswith((await anext(aiter(stream))).text[:1])

    async def rest_cancel(self) -> bool:
        body = {"messages": self._messages, "stream": True}
        async with self._http.stream("POST", _CHAT, json=body) as response:
            return response.status_code == 200

    async def grpc_invalid(self) -> bool:
        try:
            await self._llm.chat(self._messages, max_tokens=10**6)
        except InvalidRequestError as error:
            return error.field == "sampling.max_tokens"
        return False

    async def rest_invalid(self) -> bool:
        response = await self._http.post(_CHAT, json=self._body | {"top_p": 2})
        return response.status_code == 400

    async def responses(self) -> bool:
        body = {"input": self._messages, "max_output_tokens": self._tokens}
        made = (await self._http.post("/v1/responses", json=body)).json()
        stored = (await self._http.get(path := f"/v1/responses/{made['id']}")).json()
        is_deleted = (await self._http.delete(path)).is_success
        return is_deleted and stored["output"][0]["content"][0]["text"] == self._text

    async def messages(self) -> bool:
        reply = (await self._http.post("/v1/messages", json=self._body)).json()
        return bool(reply["content"][0]["text"] == self._text)

    async def adapter(self) -> bool:
        reply = await self._llm.chat(self._messages, model="tuned", max_tokens=self._tokens)
        return (reply.response.model, reply.text) == ("tuned", self._text)

    async def image(self) -> bool:
        chat = [{"role": "user", "content": [_picture(self._number % 3), "What is it?"]}]
        return (await self._llm.chat(chat, max_tokens=self._tokens)).text == self._text

    async def mask(self) -> bool:
        tokens = await self._llm.tokenize_chat(self._messages, return_assistant_mask=True)
        turn = tokens.message_spans[1]
        return sum(tokens.assistant_mask) == turn.end - turn.start > 0

    async def embed(self) -> bool:
        """A model that generates refuses it."""
        with suppress(UnsupportedError):
            return not await self._llm.embed(["a"])
        return True

    async def abandoned(self) -> bool:
        """Gives up after 5 ms to 1.5 s, depending on its number."""
        with suppress(DeadlineExceededError):
            return not await self._llm.chat(self._messages, timeout=0.005 * (1 + self._number))
        return True

    async def grpc_stalled(self) -> bool:
        request = ChatRequest(
            messages=[Message(role="user", content="Hi")],
            sampling=SamplingParams(n=64),
            return_running_usage=True,
        )
        # With a small window of its own, so that the server soon has to wait.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self._llm._target, options) as channel:
            rpc = type(self._llm.stubs.chat)(channel).ChatStream(request)
            await self._until_one_is_cut_off()
            with suppress(grpc.RpcError):
                async for _ in rpc:
                    pass
            return bool(await rpc.code() is grpc.StatusCode.ABORTED)

    async def rest_stalled(self) -> bool:
        # Each choice begins with the prompt, which fills the sockets' buffers at once.
        body = {"prompt": [10_000] * 5000, "echo": True, "return_token_ids": True, "n": 128}
        body |= {"stream": True, "max_tokens": 3000}
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            await self._until_one_is_cut_off()
            return b"cut off" in (await response.aread())[-500:]

    async def _until_one_is_cut_off(self) -> None:
        async def counts() -> set[str]:
            lines = (await self._http.get("/metrics")).text.splitlines()
            return {line for line in lines if 'status="ABORTED"' in line}

        async with asyncio.timeout(120):
            before = await counts()
            while await counts() == before:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
