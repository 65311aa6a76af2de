"""20,000 mixed calls on the paced core: every reply is checked, and memory must stay flat."""

import asyncio
import json
import random
import sys
from collections import Counter
from functools import cache

import httpx
import uvloop

from benchmarks import texts
from benchmarks.frontends import expected_text
from harness.processes import Tokenwire, on_paced_core, wait_for
from tokenwire import AsyncClient, InvalidRequestError

CALLS, ROUNDS, WORKERS = 20_000, 10, 32
# The prompt cache is meant to grow until it is full, so it is made small enough to fill at once.
CACHE_MIB, MAX_GROWTH_MB = 4, 15
MIX = {
    "grpc_stream": 25, "grpc_chat": 15, "rest_stream": 15, "rest_chat": 10, "complete": 5,
    "round_trip": 10, "grpc_cancel": 5, "rest_cancel": 5, "grpc_invalid": 5, "rest_invalid": 5,
}  # fmt: skip
_expected = cache(expected_text)


class Call:
    """Each method makes one kind of call, and returns whether the outcome was right."""

    def __init__(self, llm: AsyncClient, http: httpx.AsyncClient, number: int) -> None:
        self._llm, self._http = llm, http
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
        response = await self._http.post("chat/completions", json=self._body | {"stream": True})
        *events, done, _ = (part.removeprefix("data: ") for part in response.text.split("\n\n"))
        deltas = (json.loads(event)["choices"][0]["delta"] for event in events)
        return done == "[DONE]" and "".join(own.get("content", "") for own in deltas) == self._text

    async def rest_chat(self) -> bool:
        reply = (await self._http.post("chat/completions", json=self._body)).json()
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
        async with self._http.stream("POST", "chat/completions", json=body) as response:
            return response.status_code == 200

    async def grpc_invalid(self) -> bool:
        try:
            await self._llm.chat(self._messages, max_tokens=10**6)
        except InvalidRequestError as error:
            return error.field == "sampling.max_tokens"
        return False

    async def rest_invalid(self) -> bool:
        response = await self._http.post("chat/completions", json=self._body | {"top_p": 2})
        return response.status_code == 400


async def _soak(server: Tokenwire) -> tuple[Counter[str], list[float]]:
    kinds = random.Random(0).choices(list(MIX), list(MIX.values()), k=CALLS)
    wrong: Counter[str] = Counter()
    memory = []
    async with (
        AsyncClient(server.target, max_retries=0, timeout=60) as llm,
        httpx.AsyncClient(base_url=f"{server.url}/v1", timeout=60) as http,
    ):

        async def work(numbers: range) -> None:
            for number in numbers:
                if not await getattr(Call(llm, http, number), kinds[number])():
                    wrong[kinds[number]] += 1

        for start in range(0, CALLS, CALLS // ROUNDS):
            numbers = range(start, start + CALLS // ROUNDS)
            await asyncio.gather(*(work(numbers[worker::WORKERS]) for worker in range(WORKERS)))
            memory.append(server.memory_mb())
            print(f"{numbers.stop} calls: {memory[-1]:.0f} MB, {wrong.total()} wrong", flush=True)
    return wrong, memory


def main() -> None:
    with on_paced_core("--prompt-cache-mib", CACHE_MIB, step_ms=2) as (server, _):
        wrong, memory = uvloop.run(_soak(server))
        for gauge in ("active_calls", "sequences", "engine_jobs"):
            wait_for(lambda: not server.metric(f"tokenwire_{gauge}"), f"no {gauge}")  # noqa: B023
    if wrong or memory[-1] - memory[1] > MAX_GROWTH_MB:
        sys.exit(f"Failed: wrong replies {dict(wrong)}, growth {memory[-1] - memory[1]:.0f} MB")


if __name__ == "__main__":
    main()
