"""vLLM's routes that tell routers and trainers how the server runs. All are read from GetModel."""

from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qs

import msgspec

from tokenwire.v1.model_pb2 import GetModelRequest, Model
from tokenwire_server.chat.capability import Capability
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error

_Answer = Callable[[Model, Exchange], object]


class ServerInfoApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        answers: dict[str, _Answer] = {
            "/version": _versions,
            "/server_info": _configuration,
            "/get_world_size": _world_size,
            "/is_sleeping": lambda model, _: {"is_sleeping": model.engine_info.is_asleep},
            "/is_paused": lambda model, _: {"is_paused": bool(model.pause_reason)},
            "/kv_event_sources": lambda model, _: msgspec.Raw(
                model.engine_info.kv_event_sources or "{}"
            ),
        }
        return {
            path: Route(partial(self._send, each), send_error) for path, each in answers.items()
        }

    async def _send(self, answer: _Answer, exchange: Exchange) -> None:
        model = await self._backend.get_model(GetModelRequest(), exchange.caller)
        await exchange.respond_json(answer(model, exchange))


def _versions(model: Model, _: Exchange) -> Json:
    """vLLM's clients decide by `version` which of its features they may use."""
    vllm = model.engine_info.version if model.engine == "vllm" else None
    return {
        "version": vllm or model.server_version,
        "tokenwire_version": model.server_version,
        "vllm_version": vllm,
        "model_commit": model.commit or None,
    }


def _world_size(model: Model, exchange: Exchange) -> Json:
    info, query = model.engine_info, parse_qs(exchange.query.decode("latin-1").lower())
    is_for_one_copy = query.get("include_dp", [""])[-1] in ("false", "0", "no", "off")
    return {"world_size": info.world_size // ((is_for_one_copy and info.data_parallel_size) or 1)}


def _configuration(model: Model, _: Exchange) -> Json:
    """Only what trainers read. vLLM's whole configuration and environment can hold secrets."""
    info, offered = model.engine_info, {each.name for each in model.capabilities if each.supported}
    lora = {key: getattr(info, key) for key in ("max_loras", "max_lora_rank", "max_cpu_loras")}
    backend = info.weight_transfer_backend
    config = {
        "model_config": {
            "served_model_name": model.name,
            "dtype": f"torch.{info.dtype}" if info.dtype else None,
            "max_model_len": model.context_length or None,
            "logprobs_mode": info.logprobs_mode or None,
            "max_logprobs": model.limits.max_logprobs,
            "return_sampling_mask": Capability.SAMPLING_MASK in offered,
            "enable_return_routed_experts": Capability.ROUTED_EXPERTS in offered,
            "sleep_preserve_parameter_names": info.preserved_parameters[:],
        },
        "parallel_config": {
            "tensor_parallel_size": info.tensor_parallel_size,
            "data_parallel_size": info.data_parallel_size,
        },
        "lora_config": lora if info.max_loras else None,
        "weight_transfer_config": {"backend": backend} if backend else None,
    }
    return {"vllm_config": config}
