"""Splits a ChatManyRequest into its calls, whose requests stay bytes.

A request is parsed only when its call starts. So one that is malformed fails alone, and one that
waits takes little memory.
"""

import asyncio
from functools import partial
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatCall, ChatManyRequest
from tokenwire_server.intake.memory.scanning import protobuf_cost
from tokenwire_server.intake.threads import parse_in_turn
from tokenwire_server.rpc.receiving import SCANNED_FROM


def _with_unparsed_calls() -> Any:
    """The class of a ChatManyRequest in whose calls every message and string is bytes."""
    file = FileDescriptorProto(name="unparsed.proto", package="tokenwire.v1", syntax="proto3")
    for kind in (ChatManyRequest, ChatCall):
        kind.DESCRIPTOR.CopyToProto(file.message_type.add())
    for field in file.message_type[1].field:
        if field.type in (FieldDescriptorProto.TYPE_MESSAGE, FieldDescriptorProto.TYPE_STRING):
            field.type = FieldDescriptorProto.TYPE_BYTES
            field.ClearField("type_name")
    return GetMessages([file])[ChatManyRequest.DESCRIPTOR.full_name]


_Unparsed = _with_unparsed_calls()


async def split(data: bytes) -> Any:
    try:
        if len(data) > SCANNED_FROM:  # This refuses a message of millions of empty calls.
            await asyncio.to_thread(protobuf_cost, _Unparsed.DESCRIPTOR, data)
        return await parse_in_turn(len(data), partial(_Unparsed.FromString, data))
    except (DecodeError, IndexError):
        raise InvalidRequestError("a message is not a valid ChatManyRequest") from None
