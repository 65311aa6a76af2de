"""Checks a caller's key, and keeps the caches of different teams apart."""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tokenwire.errors import AuthenticationError, InvalidRequestError, UnsupportedError
from tokenwire_server.intake.caller import Caller

_NOT_IN_SALTS = frozenset("@/\\\0")


@dataclass(frozen=True, slots=True)
class Team:
    """The keys that have one name, or a single key that has none."""

    id: bytes = b""
    """It is the same on every worker and replica, which may share a cache."""
    name: str = ""
    key_digests: tuple[bytes, ...] = field(default=(), compare=False)


_NOBODY = Team()


def key_digest(authorization: str | None) -> bytes:
    return _digest((authorization or "").partition(" ")[2].strip())


class Keys:
    """Keys are looked up by their digests, so the time that it takes tells nothing of them."""

    def __init__(self, keys: Collection[str] = (), admin_keys: Collection[str] = ()) -> None:
        self._admins = {digest: Team(digest) for digest in map(_digest, admin_keys)}
        self._teams: dict[bytes, Team] = {}
        self._has_had_several_teams = False
        self.replace(keys)

    def replace(self, keys: Collection[str]) -> None:
        """`keys` may be a mapping, which has each key's name or an empty string."""
        names = keys if isinstance(keys, Mapping) else dict.fromkeys(keys, "")
        members: defaultdict[tuple[bytes, str], list[bytes]] = defaultdict(list)
        for key, name in names.items():
            members[_digest(f"team {name}" if name else key), name].append(_digest(key))
        teams = [Team(*team, tuple(digests)) for team, digests in members.items()]
        # A team that is left alone must not reach the caches of those that have gone.
        self._has_had_several_teams |= len(teams) > 1 or any(map(self._is_newcomer, teams))
        self._teams = {digest: team for team in teams for digest in team.key_digests}

    def _is_newcomer(self, team: Team) -> bool:
        """Whether it shares neither its name nor a key with the teams so far, if there are any."""
        is_known = team in self._teams.values() or self._teams.keys() & team.key_digests
        return bool(self._teams and not is_known)

    def team_of(self, caller: Caller) -> Team:
        """All callers without a right key are one team."""
        if not self._teams:
            return _NOBODY
        digest = key_digest(caller.authorization)
        return self._teams.get(digest) or self._admins.get(digest, _NOBODY)

    def check(self, caller: Caller) -> Team:
        """An admin's key will do too, as a trainer has one address for all its calls."""
        if self._teams:
            _check_scheme(caller, "API")
        if (team := self.team_of(caller)) is _NOBODY and self._teams:
            raise AuthenticationError("the API key is wrong")
        return team

    def check_admin(self, caller: Caller) -> None:
        if not self._admins:
            self.check(caller)
            raise UnsupportedError("admin calls are off: the server runs without --admin-key")
        _check_scheme(caller, "admin")
        if key_digest(caller.authorization) not in self._admins:
            raise AuthenticationError("the admin key is wrong")

    def private_salt(self, team: Team, salt: str) -> str:
        """The caller's salt, changed so that no other team can arrive at the same one.

        A server's only team keeps its own, so that routers can compute its cache keys.
        """
        if len(salt) > 128 or not _NOT_IN_SALTS.isdisjoint(salt):
            problem = "must have at most 128 characters, and no @, slash, backslash or NUL"
            raise InvalidRequestError(problem, field="cache_salt")
        if self._has_had_several_teams or (self._teams and not team.key_digests):
            return hmac.digest(team.id, salt.encode(), "sha256").hex()
        return salt


def _check_scheme(caller: Caller, kind: str) -> None:
    if (caller.authorization or "").partition(" ")[0].lower() != "bearer":
        raise AuthenticationError(f"this server needs an {kind} key: `authorization: Bearer KEY`")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
