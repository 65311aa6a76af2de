"""vLLM's routes for pausing, sleeping and updating weights, as its trainers call them."""

import json
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from tokenwire.errors import AbortedError, InvalidRequestError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire.wire.admin import pause_mode, update_weights_request
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import refuse_unsupported
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.service.admin.engine_control import EngineRequest

_NAMES = {"parts": "tags", "finish": "weight_version", "start": ""}


class WeightsApi:
    def __init__(self, backend: Backend) -> None:
        self._admin = backend.admin

    def routes(self) -> Routes:
        post = partial(Route, send_error=send_error, methods=("POST",), needs_admin_key=True)
        return {
            "/pause": post(self._pause),
            "/resume": post(self._resume),
            "/reset_prefix_cache": post(self._reset_prefix_cache),
            "/sleep": post(self._sleep),
            "/wake_up": post(self._wake),
            "/init_weight_transfer_engine": post(self._connect, has_body=True),
            "/shutdown_weight_transfer_engine": post(self._disconnect),
            "/start_weight_update": post(self._start),
            "/update_weights": post(self._update, has_body=True),
            "/finish_weight_update": post(self._finish),
        }

    async def _pause(self, exchange: Exchange) -> None:
        query = _query(exchange, mode="abort", clear_cache="true")
        mode = pause_mode(query["mode"][-1].replace("wait", "finish"))
        clears = _is_on(query, "clear_cache")
        state = await self._admin.control_engine(pb.PauseRequest(mode=mode), exchange.caller)
        if clears and not state.is_asleep:
            request = pb.ResetPrefixCacheRequest(reset_running_requests=True, reset_external=True)
            await self._admin.control_engine(request, exchange.caller)
        await _respond(exchange, state, status="paused")

    async def _resume(self, exchange: Exchange) -> None:
        await self._call(exchange, pb.ResumeRequest(), status="resumed")

    async def _reset_prefix_cache(self, exchange: Exchange) -> None:
        query = _query(exchange, reset_running_requests="false", reset_external="false")
        request = pb.ResetPrefixCacheRequest(**{name: _is_on(query, name) for name in query})
        try:
            await self._call(exchange, request, success=True)
        except AbortedError:  # This is how vLLM's route says that the cache is in use.
            await exchange.respond_json({"success": False})

    async def _sleep(self, exchange: Exchange) -> None:
        query = _query(exchange, level="1", mode="abort")
        request = pb.SleepRequest(
            discard_weights=_choice(query, "level", "1", "2") == "2",
            abort=_choice(query, "mode", "abort", "wait") == "abort",
        )
        await self._call(exchange, request, status="sleeping")

    async def _wake(self, exchange: Exchange) -> None:
        parts = filter(None, _query(exchange, tags="")["tags"])
        await self._call(exchange, pb.WakeRequest(parts=parts))

    async def _connect(self, exchange: Exchange) -> None:
        exchange.ignored.add_others(exchange.body, ("init_info",))
        info = exchange.body.require("init_info").json_text("init_info")
        await self._call(exchange, pb.TransferWeightsRequest(init_info=info))

    async def _disconnect(self, exchange: Exchange) -> None:
        await self._call(exchange, pb.TransferWeightsRequest(disconnect=True))

    async def _start(self, exchange: Exchange) -> None:
        request = pb.TransferWeightsRequest(start=pb.PAUSE_MODE_KEEP)
        await self._call(exchange, request)

    async def _update(self, exchange: Exchange) -> None:
        """A step of vLLM's transfer, or with `path` a whole update from a folder."""
        body = exchange.body
        if "update_info" in body:
            exchange.ignored.add_others(body, ("update_info",))
            step = pb.TransferWeightsRequest(update_info=json.dumps(body.data["update_info"]))
            await self._call(exchange, step)
        else:
            exchange.ignored.add_others(body, ("path", "version", "mode"))
            await self._call(exchange, update_weights_request(body))

    async def _finish(self, exchange: Exchange) -> None:
        await exchange.read_body(may_be_empty=True)
        refuse_unsupported(exchange.body, {"baseline": None})
        exchange.ignored.add_others(exchange.body, ("weight_version",))
        request = pb.TransferWeightsRequest(finish=exchange.body.string("weight_version") or "")
        await self._call(exchange, request)

    async def _call(self, exchange: Exchange, request: EngineRequest, **more: Any) -> None:
        exchange.name_in_body = lambda field: _NAMES.get(field, field)
        state = await self._admin.control_engine(request, exchange.caller)
        await _respond(exchange, state, **more)


async def _respond(exchange: Exchange, state: pb.EngineState, **more: Any) -> None:
    fields = {field.name: getattr(state, field.name) for field in state.DESCRIPTOR.fields}
    await exchange.respond_json(fields | more)


def _query(exchange: Exchange, **defaults: str) -> dict[str, list[str]]:
    given = parse_qs(exchange.query.decode("latin-1"))
    for name in given.keys() - defaults.keys():
        exchange.ignored.add(name)
    return {name: given.get(name, [default]) for name, default in defaults.items()}


def _is_on(query: dict[str, list[str]], name: str) -> bool:
    """These are the spellings that vLLM's routes take."""
    yes, no = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
    return _choice(query, name, *yes, *no) in yes


def _choice(query: dict[str, list[str]], name: str, *allowed: str) -> str:
    if (value := query[name][-1].lower()) not in allowed:
        raise InvalidRequestError(f"must be one of {', '.join(allowed)}", field=name)
    return value
