"""A cache of the messages that were read and checked for an earlier request."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from weakref import WeakValueDictionary

from tokenwire.v1 import conversation_pb2 as pb
from tokenwire_server.chat.conversation import Message


class KnownMessages:
    """It takes no memory for messages: each is known only while something else refers to it."""

    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[tuple[str, bytes], Message] = WeakValueDictionary()

    def read(
        self, messages: Sequence[pb.Message], salt: str, read: Callable[[pb.Message, int], Message]
    ) -> list[Message]:
        """`read` takes a message that is not known, and its index."""
        result, find = [], self._by_digest.get
        for index, sent in enumerate(messages):
            key = salt, sha256(sent.SerializeToString()).digest()
            if (message := find(key)) is None:
                message = read(sent, index)
                if not message.images:  # An image holds its index, which differs between requests.
                    self._by_digest[key] = message
            result.append(message)
        return result
