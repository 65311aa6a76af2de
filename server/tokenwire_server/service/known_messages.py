"""Finds the messages of a long conversation that were read and checked for an earlier request."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from weakref import WeakValueDictionary

from tokenwire.v1 import conversation_pb2 as pb
from tokenwire_server.chat.conversation import Message


class KnownMessages:
    """It keeps no message alive. One is known for as long as a prompt's history holds it."""

    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[tuple[str, bytes], Message] = WeakValueDictionary()

    def read(
        self, messages: Sequence[pb.Message], salt: str, read: Callable[[pb.Message, int], Message]
    ) -> list[Message]:
        result, find = [], self._by_digest.get
        for index, own in enumerate(messages):
            key = salt, sha256(own.SerializeToString()).digest()
            if (message := find(key)) is None:
                message = read(own, index)
                if not message.images:  # An image knows its place in the request.
                    self._by_digest[key] = message
            result.append(message)
        return result
