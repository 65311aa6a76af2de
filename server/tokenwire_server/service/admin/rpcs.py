"""The work of AdminService, once its caller is known to hold the admin key."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_server.service.admin.adapters import Adapters
from tokenwire_server.service.admin.weights import Weights
from tokenwire_server.service.model import ServedModel

_OF_WEIGHTS: dict[str, Callable[[Weights, Any], Awaitable[pb.EngineState]]] = {
    "Pause": Weights.pause,
    "Resume": Weights.resume,
    "ResetPrefixCache": Weights.reset_prefix_cache,
    "UpdateWeights": Weights.update,
    "TransferWeights": Weights.transfer,
    "Sleep": Weights.sleep,
    "Wake": Weights.wake,
}


async def administer(
    method: str, request: Any, model: ServedModel, adapters: Adapters, weights: Weights | None
) -> Any:
    if method == "LoadAdapter":
        steady = weights.steady if weights else nullcontext
        replaced = await adapters.load(model, request.name, request.path, steady)
        return pb.LoadAdapterResponse(replaced=replaced)
    if method == "UnloadAdapter":
        await adapters.unload(model, request.name)
        return pb.UnloadAdapterResponse()
    if not weights:
        raise UnsupportedError(f"{method} is not supported: {model.task.explanation}")
    return await _OF_WEIGHTS[method](weights, request)
