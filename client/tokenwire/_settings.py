"""Checks the settings that gRPC has to carry, whose own errors name no cause."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal
from urllib.parse import quote, urlsplit

Metadata = tuple[tuple[str, Any], ...]
Timeout = float | Literal["auto"] | None

_KEY = re.compile(r"[0-9A-Za-z_.-]+")
_USES_TLS = {"http": False, "grpc": False, "https": True, "grpcs": True}
_VALUE = re.compile(r"[ -~]*")
# About 30 years. gRPC counts a deadline in 64 bits of nanoseconds, and a later one wraps around.
_LONGEST_TIMEOUT = 1e9


def checked_target(target: str) -> tuple[str, bool]:
    """Takes a URL too. Returns gRPC's target, and whether the URL asks for TLS."""
    scheme = target.partition("://")[0].lower()
    if scheme == target.lower() or scheme not in _USES_TLS:
        return target, False
    url, uses_tls = urlsplit(target), _USES_TLS[scheme]
    if url.path.strip("/") or url.query or "@" in url.netloc or not url.hostname:
        raise ValueError(
            "target must be only the host and the gRPC port, such as 'localhost:50051'; "
            "a URL with a path such as /v1 is for an HTTP client"
        )
    return url.netloc if url.port else f"{url.netloc}:{443 if uses_tls else 80}", uses_tls


def checked_metadata(metadata: Mapping[str, str] | None) -> Metadata:
    """An error names the key and never the value, which may be a secret."""
    if metadata and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
    pairs = []
    for given, value in (metadata or {}).items():
        key = _as_text(given)
        if not isinstance(key, str) or not _KEY.fullmatch(key):
            raise ValueError(
                f"the metadata key {given!r} must be made of ASCII letters, digits, '-', '_' or '.'"
            )
        if key.lower().endswith("-bin"):
            if not isinstance(value, bytes):
                raise ValueError(f"metadata[{key!r}] must be bytes, as its key ends in '-bin'")
        elif value is not None and not _is_printable(_as_text(value)):
            raise ValueError(
                f"metadata[{key!r}] must be a text of printable ASCII characters; "
                "encode it, or send bytes under a key that ends in '-bin'"
            )
        pairs.append((key.lower(), value))
    return tuple(pairs)


def authorization(api_key: str | None) -> dict[str, str]:
    """The metadata for a key. The server too overlooks the white space around one."""
    key = str(_as_text(api_key or "")).strip()
    if not _is_printable(key):
        raise ValueError("api_key must be made of printable ASCII characters")
    return {"authorization": f"Bearer {key}"} if key else {}


def checked_session(session_id: object) -> str:
    """The id as a header can carry it, or an empty string."""
    return "" if session_id is None else quote(str(session_id), safe=":/=+@", errors="replace")


def checked_timeout(timeout: object) -> Timeout:
    """A timeout that is beyond gRPC's range, such as infinity, is none."""
    if timeout is None:
        return None
    if timeout == "auto":
        return "auto"
    if not isinstance(timeout, Real) or timeout != timeout:  # Only NaN differs from itself.
        raise ValueError(f"timeout must be a number of seconds, 'auto' or None, not {timeout!r}")
    return float(timeout) if timeout < _LONGEST_TIMEOUT else None


def _as_text(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _is_printable(value: object) -> bool:
    return isinstance(value, str) and bool(_VALUE.fullmatch(value))
