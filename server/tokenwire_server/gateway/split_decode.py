"""Frees the prefill's blocks when the gateway itself refuses the decode half of a split request."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from tokenwire.errors import TokenwireError
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.wire.requests import kv_transfer_params
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange


def is_decode(exchange: Exchange) -> bool:
    params = exchange.body.data.get("kv_transfer_params")
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))


async def handle_decode(
    handle: Callable[[Exchange], Awaitable[None]], exchange: Exchange, backend: Backend
) -> None:
    """The service frees the blocks of any request that it refuses, such as one with no prompt."""
    has_reached_service = asyncio.Event()
    exchange.caller = replace(exchange.caller, on_generation=has_reached_service.set)
    try:
        await handle(exchange)
    except TokenwireError:
        if not has_reached_service.is_set():
            with suppress(TokenwireError):
                empty = CompletionRequest(kv_transfer_params=kv_transfer_params(exchange.body))
                await backend.complete(empty, exchange.caller)
        raise
