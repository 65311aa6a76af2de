"""Checks a caller's key, and keeps the caches of different keys apart."""

import hashlib
import hmac
from collections.abc import Collection

from tokenwire.errors import AuthenticationError, InvalidRequestError
from tokenwire_server.intake.caller import Caller

_NOT_IN_SALTS = frozenset("@/\\\0")


class Keys:
    def __init__(self, keys: Collection[str], kind: str = "API") -> None:
        self._kind = kind
        self._digests = {hashlib.sha256(key.encode()).digest() for key in keys}

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, caller: Caller) -> bytes:
        """Returns an id of the caller's key, which is empty if no key is demanded."""
        if not self._digests:
            return b""
        scheme, _, key = (caller.authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError(
                f"this server needs an {self._kind} key: `authorization: Bearer KEY`"
            )
        # Comparing digests, and all of them, takes the same time whatever the key.
        digest = hashlib.sha256(key.strip().encode(errors="replace")).digest()
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise AuthenticationError(f"the {self._kind} key is wrong")
        return digest

    def private_salt(self, key_id: bytes, salt: str) -> str:
        """The caller's salt, changed so that no other key can arrive at the same one.

        It is the same on every worker and replica, which may share a cache.
        """
        if len(salt) > 128 or not _NOT_IN_SALTS.isdisjoint(salt):
            problem = "must have at most 128 characters, and no @, slash, backslash or NUL"
            raise InvalidRequestError(problem, field="cache_salt")
        if len(self._digests) < 2:
            return salt
        return hmac.digest(key_id, salt.encode(), "sha256").hex()
