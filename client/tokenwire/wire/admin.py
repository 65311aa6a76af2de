"""The admin requests that the client and the gateway both make."""

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire.wire.fields import Fields

_MODES = {"keep": pb.PAUSE_MODE_KEEP, "finish": pb.PAUSE_MODE_FINISH, "abort": pb.PAUSE_MODE_ABORT}


def pause_mode(name: str | None) -> pb.PauseMode.ValueType:
    if name is not None and name not in _MODES:
        problem = f"must be 'keep', 'finish' or 'abort', not {str(name)[:40]!r}"
        raise InvalidRequestError(problem, field="mode")
    return _MODES[name or "keep"]


def update_weights_request(body: Fields) -> pb.UpdateWeightsRequest:
    """`version` may be an integer too, because trainers often use their step number."""
    version = body.data.get("version")
    return pb.UpdateWeightsRequest(
        path=body.required_string("path"),
        version=str(version) if type(version) is int else body.string("version"),
        mode=pause_mode(body.string("mode")),
    )
