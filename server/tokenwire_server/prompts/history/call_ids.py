"""Gives calls the ids that a format needs. A call's id depends only on the calls before it."""

import hashlib
import re
import string
from collections.abc import Callable, Collection
from dataclasses import replace

from tokenwire_server.chat.conversation import Call, Message
from tokenwire_server.chat.probes import PROBE_CALL, PROBE_USER, probe_call
from tokenwire_server.prompts.history.trials import Trials

IdRule = Callable[[Call, int, Collection[str]], str]
"""Takes a call, its number in the conversation and the ids of the earlier ones."""
_SHORT = re.compile(r"[a-zA-Z0-9]{9}")
_ALPHANUMERICS = string.ascii_letters + string.digits


def find_id_rule(trials: Trials) -> IdRule:
    def text(*calls: Call) -> str:
        messages = [PROBE_USER]
        for call in calls:
            messages.append(Message("assistant", "", calls=[call]))
            messages.append(Message("tool", "Done", call_id=call.id))
        return trials.text(messages)

    unoffered = replace(PROBE_CALL, name="probe_unoffered")
    if (usual := text(unoffered)) and not text(replace(unoffered, id=f"call_{'0' * 24}")):
        return _short_id
    if unoffered.id in usual and unoffered.name not in usual:
        return _id_with_name
    other = probe_call(7)
    repeated = text(unoffered, replace(other, id=unoffered.id))
    is_alike = repeated == text(unoffered, other).replace(other.id, unoffered.id)
    return _given_id if is_alike else _unique_id


def _given_id(call: Call, number: int, taken: Collection[str]) -> str:
    return call.id or _short_id(call, number, taken)


def _unique_id(call: Call, number: int, taken: Collection[str]) -> str:
    """For a format that looks for a result's call in all turns. Some clients count in each."""
    return unused_id(call.id, taken) if call.id in taken else _given_id(call, number, taken)


def _short_id(call: Call, number: int, taken: Collection[str]) -> str:
    """Nine letters and digits, as Mistral's formats demand."""
    if _SHORT.fullmatch(call.id):
        return call.id
    return unused_id(call.id or str(number), taken)


def _id_with_name(call: Call, number: int, taken: Collection[str]) -> str:
    """For a format that writes no name beside the id. Kimi K2 writes its ids like this."""
    prefix = f"functions.{call.name}:"
    is_native = call.id.startswith(prefix) and call.id[len(prefix) :].isdecimal()
    return call.id if is_native and call.id not in taken else f"{prefix}{number}"


def unused_id(seed: str, taken: Collection[str]) -> str:
    """Nine letters and digits, the same in every request."""
    candidate, attempt = _hash(seed), 0
    while candidate in taken:
        attempt += 1
        candidate = _hash(f"{seed} {len(taken) + attempt}")
    return candidate


def _hash(text: str) -> str:
    return "".join(_ALPHANUMERICS[byte % 62] for byte in hashlib.sha256(text.encode()).digest()[:9])
