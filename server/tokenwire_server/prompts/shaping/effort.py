"""Gives `reasoning_effort` to a template in the variables, and with the values, that it reads."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire_server.chat.conversation import EFFORTS, Conversation
from tokenwire_server.chat.probes import PROBE_USER, SampleRenderer

USUAL_VARIABLES = frozenset({"reasoning_effort", "enable_thinking"})
_THINKING = "(?:think|thinking|reasoning)"
_SWITCH = re.compile(rf"(?:enable_|use_)?{_THINKING}(?:_mode|_enabled)?")
_LEVEL = re.compile(rf"(?:{_THINKING}_)?effort|{_THINKING}_(?:strength|level)")
_SPELLINGS = {**{level: level for level in EFFORTS}, "no_think": "none"}
_USUAL_LEVELS = ("low", "medium", "high")
_OFF_AND_ON = ((False, True), ("disabled", "enabled"), ("chat", "thinking"))


def usual_variables(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


@dataclass(frozen=True)
class EffortMapping:
    switches: Mapping[str, tuple[Any, Any]]
    """The variables that turn thinking off and on, each with those two values."""
    levels: Mapping[str, Mapping[str, str]]
    """The variables that take a level, each with its word for every effort that it tells apart."""
    flags: Mapping[str, str]
    """The booleans that select one effort below the template's default, each with that effort."""

    @property
    def variables(self) -> frozenset[str]:
        """All that an effort may set."""
        return USUAL_VARIABLES.union(self.switches, self.levels, self.flags)

    def variables_for(self, effort: str) -> dict[str, Any]:
        variables = usual_variables(effort)
        variables |= {name: values[effort != "none"] for name, values in self.switches.items()}
        variables |= {name: nearest_level(effort, levels) for name, levels in self.levels.items()}
        for name, level in self.flags.items():
            variables[name] = 0 < EFFORTS.index(effort) <= EFFORTS.index(level)
        return variables


def find_effort_mapping(
    write: SampleRenderer[str], names: Collection[str], literals: Collection[str]
) -> EffortMapping:
    """Tries those of the template's variables whose `names` suggest such a setting."""

    def prompt(variables: Mapping[str, Any]) -> str:
        return write(Conversation([PROBE_USER], variables=variables))

    switches: dict[str, tuple[Any, Any]] = {}
    for name in sorted(filter(_SWITCH.fullmatch, names)):
        for values in _OFF_AND_ON:
            off, on = (prompt({name: value}) for value in values)
            if off and on and off != on:
                switches.setdefault(name, values)
    turned_on = {name: on for name, (_, on) in switches.items()}
    levels = {
        name: found
        for name in sorted(filter(_LEVEL.fullmatch, names))
        if (found := _levels(name, turned_on, literals, prompt))
    }
    flags = {f"{level}_effort": level for level in EFFORTS if f"{level}_effort" in names}
    return EffortMapping(switches, levels, flags)


def _levels(
    name: str,
    others: Mapping[str, Any],
    literals: Collection[str],
    prompt: Callable[[Mapping[str, Any]], str],
) -> dict[str, str]:
    """The levels that a variable tells apart, each with its spelling. Empty if it has no effect."""
    unknown = prompt({**others, name: "unknown"})
    spellings = [word for word in _SPELLINGS if word in EFFORTS or word in literals]
    prompts = {word: text for word in spellings if (text := prompt({**others, name: word}))}
    if len(set(prompts.values())) < 2:
        return {}
    if "unknown" in unknown:  # It prints any value, but its model has learnt only the usual ones.
        learnt = (word for word in prompts if word in _USUAL_LEVELS or word in literals)
        return {_SPELLINGS[word]: word for word in learnt}
    known = [word for word, text in prompts.items() if text != unknown or word in literals]
    # If other values fall back on a level that the template does not name, it may be any of them.
    if unknown and unknown not in map(prompts.get, known):
        known = list(prompts)
    return {_SPELLINGS[word]: word for word in known}


def nearest_level(effort: str, levels: Mapping[str, str]) -> str:
    """Of two that are equally near, the higher. Only "none" itself turns thinking off."""

    def distance(level: str) -> tuple[bool, int, int]:
        steps = EFFORTS.index(level) - EFFORTS.index(effort)
        return level == "none" and steps != 0, abs(steps), -steps

    return levels[min(levels, key=distance)]
