"""One caller's stored responses, and the items that a request takes from them."""

import re
import secrets
from typing import Any

import msgspec

from tokenwire.errors import TooLargeError, UnavailableError
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.errors import NotFoundError
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.responses.store import ResponseStore
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.keys import key_digest
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.intake.memory import costs

Item = tuple[Any, str]
"""An input item, and the field of the body that it came through."""
_VERSION = 1
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that items need no entries of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Stored(msgspec.Struct):
    """The stored format. A change needs a new version, and a reader for each older one."""

    version: int
    response: Json
    input: list[Any]
    """All the items that led to the response, those of earlier ones too."""


class _Versioned(msgspec.Struct):
    version: int


class StoredResponses:
    def __init__(self, store: ResponseStore, backend: Backend, caller: Caller) -> None:
        self._store = store
        self._backend = backend
        self._caller = caller
        self._prefixes: list[str] = []
        self._loaded: dict[str, Stored] = {}
        self.bytes_used = 0
        """The size of the items that were taken from the store."""

    async def identify_caller(self) -> list[str]:
        """Checks its key. Returns the prefixes of its responses, of which new ones get the first.

        A team's are under its name. Those from before a key had a name are under the key's digest.
        """
        if not self._prefixes:
            team = await self._backend.team_of(self._caller)
            digests = dict.fromkeys((key_digest(self._caller.authorization), *team.key_digests))
            owners = [f"team:{team.name}"] * bool(team.name) + [each.hex() for each in digests]
            self._prefixes = [f"tokenwire:responses:{owner}:" for owner in owners]
        return self._prefixes

    async def save(self, response: Json, items: list[Item]) -> bool:
        prefix = (await self.identify_caller())[0]
        value = msgspec.json.encode(Stored(_VERSION, response, [item for item, _ in items]))
        return await self._store.put(prefix + response["id"], value)

    async def load(self, response_id: str, field: str = "") -> Stored:
        if response_id in self._loaded:
            return self._loaded[response_id]
        is_ours = _RESPONSE_ID.fullmatch(response_id)
        for prefix in await self.identify_caller():
            if is_ours and (value := await self._store.get(prefix + response_id)):
                break
        else:
            raise self._missing(response_id, field)
        await self._caller.memory.request.add(len(value) * costs.STORED_BYTE)
        if msgspec.json.decode(value, type=_Versioned).version != _VERSION:
            raise UnavailableError(
                "a later release of the server stored this response", field=field
            )
        stored = msgspec.json.decode(value, type=Stored)
        # Of a response that is only referred to, the input is not needed again.
        self._loaded[response_id] = Stored(stored.version, stored.response, [])
        return stored

    async def delete(self, response_id: str) -> None:
        for prefix in await self.identify_caller():
            if await self._store.delete(prefix + response_id):
                return
        raise self._missing(response_id, "")

    async def items(self, body: Fields) -> list[Item]:
        """The request's input, after that of its previous response, with references resolved."""
        items: list[Item] = []
        if previous := body.string("previous_response_id"):
            stored = await self.load(previous, field := "previous_response_id")
            output = stored.response["output"] or [{"role": "assistant", "content": ""}]
            items = [(item, field) for item in (*stored.input, *output)]
            self._count([item for item, _ in items], field)
        if isinstance(text := body.data.get("input"), str):
            return [*items, ({"role": "user", "content": text}, "input")]
        for item, path in body.items("input"):
            fields = Fields(item, path)
            kind = fields.string("type") or ("message" if "role" in fields else "item_reference")
            items.append((await self._referred(fields) if kind == "item_reference" else item, path))
        return items

    async def _referred(self, reference: Fields) -> Json:
        wanted, field = reference.require("id").string("id") or "", reference.path("id")
        if found := _ITEM_ID.fullmatch(wanted):
            stored = await self.load(f"resp_{found[1]}", field)
            for item in stored.response["output"]:
                if item["id"] == wanted:
                    self._count(item, field)
                    return dict(item)
        raise NotFoundError(f"{wanted[:80]!r} is no item of a stored response", field=field)

    def _count(self, taken: object, field: str) -> None:
        self.bytes_used += len(msgspec.json.encode(taken))
        if self.bytes_used > (limit := LIMITS.max_request_bytes):
            problem = f"brings the stored items to {self.bytes_used} bytes; the limit is {limit}"
            raise TooLargeError(problem, field=field, numbers={"limit": limit})

    def _missing(self, response_id: str, field: str) -> NotFoundError:
        return NotFoundError(
            f"response {response_id[:80]!r} was not found. It may have been deleted, or made with "
            f"store set to false or with another team's key; and {self._store.why_missing}",
            field=field,
        )
