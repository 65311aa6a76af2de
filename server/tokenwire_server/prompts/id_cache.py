"""Remembers the ids of texts, so that a long conversation costs only its new turn."""

import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable

_ENTRY_OVERHEAD = 300  # Bytes for the key's tuple, the array's header and the table's slot.
Key = tuple[str, ...]


class IdCache:
    """Drops what was used least recently to stay under a size. Keys start with the cache salt."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Key, array[int]] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0
        self.hits = 0
        self.misses = 0

    def get(self, key: Key) -> "array[int] | None":
        with self._lock:
            ids = self._entries.get(key)
            if ids is None:
                self.misses += 1
            else:
                self.hits += 1
                self._entries.move_to_end(key)
            return ids

    def put(self, key: Key, token_ids: Iterable[int]) -> "array[int]":
        ids = array("I", token_ids)  # Python packs unsigned numbers in under half the time.
        size = _size(key, ids)
        with self._lock:
            # One huge text must not push out everybody else's.
            if size <= self._max_bytes // 8 and key not in self._entries:
                self._entries[key] = ids
                self.size += size
                while self.size > self._max_bytes:
                    self.size -= _size(*self._entries.popitem(last=False))
        return ids


def _size(key: Key, ids: "array[int]") -> int:
    return _ENTRY_OVERHEAD + sum(map(sys.getsizeof, key)) + len(ids) * ids.itemsize
