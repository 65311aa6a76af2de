"""vLLM's routes for loading and unloading LoRA adapters."""

from functools import partial

from tokenwire.v1.admin_pb2 import LoadAdapterRequest, UnloadAdapterRequest
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error

_TEXT = b"text/plain; charset=utf-8"


class AdaptersApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        post = partial(
            Route, send_error=send_error, methods=("POST",), has_body=True, needs_admin_key=True
        )
        return {
            "/v1/load_lora_adapter": post(self._load),
            "/v1/unload_lora_adapter": post(self._unload),
        }

    async def _load(self, exchange: Exchange) -> None:
        body = exchange.body.require("lora_name").require("lora_path")
        # The names of the adapter's tensors show whether it is 3D, as vLLM calls stacked experts.
        exchange.ignored.add_others(
            body, ("lora_name", "lora_path", "load_inplace", "is_3d_lora_weight")
        )
        request = LoadAdapterRequest(name=body.string("lora_name"), path=body.string("lora_path"))
        exchange.name_in_body = _name_in_body
        await self._backend.admin.load_adapter(request, exchange.caller)
        await exchange.respond(200, f"Success: {request.name!r} is loaded.".encode(), _TEXT)

    async def _unload(self, exchange: Exchange) -> None:
        exchange.ignored.add_others(exchange.body, ("lora_name",))
        request = UnloadAdapterRequest(name=exchange.body.require("lora_name").string("lora_name"))
        exchange.name_in_body = _name_in_body
        await self._backend.admin.unload_adapter(request, exchange.caller)
        await exchange.respond(200, f"Success: {request.name!r} is unloaded.".encode(), _TEXT)


def _name_in_body(field: str) -> str:
    return field and f"lora_{field}"
