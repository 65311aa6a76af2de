"""Each method of the admin clients as a request and the reading of its response, with no I/O."""

import os
from collections.abc import Sequence
from typing import Any

from tokenwire import options
from tokenwire._calls import Options, PreparedCall, checked_fields
from tokenwire.v1 import admin_pb2 as pb
from tokenwire.v1.admin_pb2 import LoadAdapterRequest, UnloadAdapterRequest
from tokenwire.wire.admin import pause_mode, update_weights_request

Path = str | os.PathLike[str]


def load_adapter(name: str, path: Path, given: Options) -> PreparedCall[bool]:
    body = checked_fields(given, options.CallOptions, name=name, path=os.fspath(path))
    request = LoadAdapterRequest(name=body.string("name"), path=body.string("path"))
    return PreparedCall("admin", "LoadAdapter", request, given, lambda reply: reply.replaced)


def unload_adapter(name: str, given: Options) -> PreparedCall[None]:
    body = checked_fields(given, options.CallOptions, name=name)
    request = UnloadAdapterRequest(name=body.string("name"))
    return PreparedCall("admin", "UnloadAdapter", request, given, lambda _: None)


def _engine_call(method: str, request: Any, given: Options) -> PreparedCall[pb.EngineState]:
    checked_fields(given, options.CallOptions)
    return PreparedCall("admin", method, request, given, lambda state: state)


def pause(mode: str, given: Options) -> PreparedCall[pb.EngineState]:
    return _engine_call("Pause", pb.PauseRequest(mode=pause_mode(mode)), given)


def resume(given: Options) -> PreparedCall[pb.EngineState]:
    return _engine_call("Resume", pb.ResumeRequest(), given)


def reset_prefix_cache(given: Options) -> PreparedCall[pb.EngineState]:
    return _engine_call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), given)


def update_weights(
    path: Path, version: str | int | None, mode: str, given: Options
) -> PreparedCall[pb.EngineState]:
    body = checked_fields(
        given, options.CallOptions, path=os.fspath(path), version=version, mode=mode
    )
    return _engine_call("UpdateWeights", update_weights_request(body), given)


def sleep(discard_weights: bool, abort: bool, given: Options) -> PreparedCall[pb.EngineState]:
    return _engine_call(
        "Sleep", pb.SleepRequest(discard_weights=discard_weights, abort=abort), given
    )


def wake(parts: Sequence[str], given: Options) -> PreparedCall[pb.EngineState]:
    return _engine_call("Wake", pb.WakeRequest(parts=parts), given)
