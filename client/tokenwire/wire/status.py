"""Errors to gRPC statuses and back."""

from typing import Any

import grpc
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from tokenwire import errors
from tokenwire.v1.chat_pb2 import CallError

DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "tokenwire"
_INT64_MAX = (1 << 63) - 1

# Where classes share a code, the first stands for a status that carries no details.
_CODES: dict[type[errors.TokenwireError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextLengthError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnsupportedError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.TooLargeError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ModelNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.AbortedError: grpc.StatusCode.ABORTED,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}
_BY_REASON = {kind.reason: kind for kind in _CODES}
_BY_CODE = {code: kind for kind, code in reversed(_CODES.items())} | {
    # A Tokenwire server sends none of these, but gRPC itself or a proxy may.
    grpc.StatusCode.CANCELLED: errors.UnavailableError,
    grpc.StatusCode.PERMISSION_DENIED: errors.AuthenticationError,
    grpc.StatusCode.UNIMPLEMENTED: errors.UnsupportedError,
    grpc.StatusCode.ALREADY_EXISTS: errors.InvalidRequestError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.InvalidRequestError,
    grpc.StatusCode.OUT_OF_RANGE: errors.InvalidRequestError,
    grpc.StatusCode.DATA_LOSS: errors.InternalError,
    grpc.StatusCode.UNKNOWN: errors.InternalError,
}
# What grpcio says of a call that this process has cancelled, which must not be tried again.
_CANCELLED_HERE = ("Locally cancelled by application!", "Channel closed!")


def code_of(error: errors.TokenwireError) -> grpc.StatusCode:
    return _CODES.get(type(error), grpc.StatusCode.UNKNOWN)


def to_status(error: errors.TokenwireError) -> status_pb2.Status:
    status = status_pb2.Status(code=code_of(error).value[0], message=str(error))
    numbers = {name: str(value) for name, value in error.numbers.items()}
    status.details.add().Pack(
        details.ErrorInfo(reason=error.reason, domain=_DOMAIN, metadata=numbers)
    )
    if error.field:
        violation = details.BadRequest.FieldViolation(field=error.field, description=error.problem)
        status.details.add().Pack(details.BadRequest(field_violations=[violation]))
    if error.retry_after is not None:
        retry = details.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(retry)
    return status


def to_call_error(error: errors.TokenwireError) -> CallError:
    return CallError(
        status=code_of(error).name,
        reason=error.reason,
        problem=error.problem,
        field=error.field,
        numbers={name: min(max(n, -_INT64_MAX), _INT64_MAX) for name, n in error.numbers.items()},
        retry_after=error.retry_after,
    )


def as_rpc_error(sent: CallError, request_id: str = "") -> grpc.RpcError:
    """What gRPC would have raised for the call, had it not been on a shared stream."""
    code = grpc.StatusCode[sent.status]
    error = (_BY_REASON.get(sent.reason) or _BY_CODE[code])(
        sent.problem,
        field=sent.field,
        numbers=sent.numbers,
        retry_after=sent.retry_after if sent.HasField("retry_after") else None,
    )
    details = to_status(error).SerializeToString()
    trailers = grpc.aio.Metadata(("x-request-id", request_id), (DETAILS_KEY, details))
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, str(error))


def from_rpc_error(failure: grpc.RpcError) -> errors.TokenwireError:
    info, request, retry = details.ErrorInfo(), details.BadRequest(), details.RetryInfo()
    trailers: Any = failure.trailing_metadata()
    for key, value in trailers or ():
        if key == DETAILS_KEY:
            for packed in status_pb2.Status.FromString(value).details:
                any(packed.Unpack(detail) for detail in (info, request, retry))
    problem = failure.details() or failure.code().name
    if info.domain != _DOMAIN:  # gRPC itself, or a proxy, ended the call.
        if failure.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in problem:
            return errors.TooLargeError(problem)
        if failure.code() is grpc.StatusCode.CANCELLED:
            if any(words in problem for words in _CANCELLED_HERE):  # gRPC may wrap them.
                return errors.AbortedError(f"the call was cancelled by this client: {problem}")
            problem = f"the server, or a proxy before it, cancelled the call: {problem}"
        return _BY_CODE[failure.code()](problem)
    kind = _BY_REASON.get(info.reason) or _BY_CODE[failure.code()]
    violation = request.field_violations[0] if request.field_violations else None
    return kind(
        violation.description if violation else problem,
        field=violation.field if violation else "",
        numbers={name: int(value) for name, value in info.metadata.items()},
        retry_after=retry.retry_delay.ToMilliseconds() / 1000 if retry.ListFields() else None,
    )
