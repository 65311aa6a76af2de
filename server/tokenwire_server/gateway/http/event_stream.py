"""The sink of an HTTP stream: sends each part of a reply as an API's server-sent events."""

import asyncio
from collections.abc import Callable
from typing import Generic

from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.service.reply_parts import Chunk, Collector, Generate, ReplyPart

KEEP_ALIVE_SECONDS = 10.0
Writer = Callable[[ReplyPart[Chunk]], bytes]
"""Turns one reply's parts, in order, into an API's events."""


async def stream(
    exchange: Exchange,
    generate: Generate[Chunk],
    writer: Writer[Chunk],
    *,
    reads_every_usage: bool = True,
) -> None:
    """`exchange.end_stream` must follow.

    The headers wait for the first part, so that a refusal is still an HTTP error. Refusals are
    quick: if the wait is long, the headers go with the first keep-alive comment.
    """
    sink = _EventSink(exchange, writer, reads_every_usage)
    try:
        await generate(sink)
    finally:
        sink.close()


async def collect(
    exchange: Exchange, generate: Generate[ChatChunk], writer: Writer[ChatChunk]
) -> None:
    """Sends nothing, for an API whose writer also builds the whole reply."""

    def take(part: ReplyPart[ChatChunk]) -> None:
        if part.details is not None:
            exchange.note_ignored(part.details.ignored)
        writer(part)

    await generate(Collector(take))


class _EventSink(Generic[Chunk]):
    keeps_reply = False

    def __init__(self, exchange: Exchange, writer: Writer[Chunk], reads_every_usage: bool) -> None:
        self.reads_every_usage = reads_every_usage
        self._exchange = exchange
        self._writer: Writer[Chunk] = writer
        self._is_quiet = True
        self._reminder: asyncio.TimerHandle | asyncio.Task[None] = self._remind_later()

    def try_write(self, part: ReplyPart[Chunk]) -> bool:
        """A part with details may need the headers or a thread, or share a write with the end."""
        if part.details is not None or self._exchange.outlet.is_blocked:
            return False
        self._send(self._writer(part))
        return True

    async def write(self, part: ReplyPart[Chunk]) -> None:
        exchange, details = self._exchange, part.details
        ignored = details.ignored if isinstance(details, ChatChunk) else ()
        exchange.note_ignored(ignored)
        if not exchange.status:
            await exchange.begin_stream()
        elif ignored:
            self._send(b": %b: %b\n\n" % exchange.ignored.header())
        await exchange.outlet.until_unblocked()
        is_large = details is not None and details.prompt_logprobs  # There may be millions.
        self._send(await asyncio.to_thread(self._writer, part) if is_large else self._writer(part))

    def close(self) -> None:
        self._reminder.cancel()

    def _send(self, events: bytes) -> None:
        if events:
            self._is_quiet = False
            self._exchange.add_to_stream(events)

    def _remind_later(self) -> asyncio.TimerHandle:
        def remind() -> None:
            self._reminder = asyncio.create_task(self._keep_alive())

        return asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, remind)

    async def _keep_alive(self) -> None:
        """Proxies and clients give up on a connection that stays silent."""
        if self._is_quiet:
            if not self._exchange.status:
                await self._exchange.begin_stream()
            self._send(b": keep-alive\n\n")
        self._is_quiet = True
        self._reminder = self._remind_later()
