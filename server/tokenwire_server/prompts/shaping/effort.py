"""Gives `reasoning_effort` to a template in the variables, and with the values, that it reads."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tokenwire_server.chat.conversation import EFFORTS

Prompter = Callable[[Mapping[str, Any]], str]
"""Renders a prompt with these variables, or gives "" if the template refuses them."""
USUAL_VARIABLES = frozenset({"reasoning_effort", "enable_thinking"})
_THINKING = "(?:think|thinking|reasoning)"
_SWITCH = re.compile(rf"(?:enable_|use_)?{_THINKING}(?:_mode|_enabled)?")
_LEVEL = re.compile(rf"(?:{_THINKING}_)?effort|{_THINKING}_(?:strength|level)")
_SPELLINGS = {**{level: level for level in EFFORTS}, "no_think": "none"}
_USUAL_LEVELS = ("low", "medium", "high")
_OFF_AND_ON = ((False, True), ("disabled", "enabled"), ("chat", "thinking"))


def usual_variables(effort: str) -> dict[str, Any]:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


class EffortMapping:
    def __init__(
        self,
        names: Collection[str],
        literals: Collection[str],
        prompt: Prompter,
    ) -> None:
        """Tries those of the template's variables whose names suggest such a setting."""
        self._switches: dict[str, tuple[Any, Any]] = {}
        for name in sorted(filter(_SWITCH.fullmatch, names)):
            for values in _OFF_AND_ON:
                off, on = (prompt({name: value}) for value in values)
                if off and on and off != on:
                    self._switches.setdefault(name, values)
        turned_on = {name: on for name, (_, on) in self._switches.items()}
        self._levels = {
            name: _levels(name, turned_on, literals, prompt)
            for name in sorted(filter(_LEVEL.fullmatch, names))
        }
        # Some templates have one boolean for the only level that is below their default.
        self._flags = {f"{level}_effort": level for level in EFFORTS if f"{level}_effort" in names}
        self._levels = {name: levels for name, levels in self._levels.items() if levels}
        self.variables = USUAL_VARIABLES.union(self._switches, self._levels, self._flags)
        """All that an effort may set."""
        self.is_read = not self.variables.isdisjoint(names)

    def variables_for(self, effort: str) -> dict[str, Any]:
        variables = usual_variables(effort)
        variables |= {name: values[effort != "none"] for name, values in self._switches.items()}
        variables |= {name: _nearest(effort, levels) for name, levels in self._levels.items()}
        for name, level in self._flags.items():
            variables[name] = 0 < EFFORTS.index(effort) <= EFFORTS.index(level)
        return variables


def _levels(
    name: str, others: Mapping[str, Any], literals: Collection[str], prompt: Prompter
) -> dict[str, str]:
    """The levels that a variable tells apart, each with its spelling. Empty if it has no effect."""
    unknown = prompt({**others, name: "unknown"})
    spellings = [word for word in _SPELLINGS if word in EFFORTS or word in literals]
    prompts = {word: text for word in spellings if (text := prompt({**others, name: word}))}
    if len(set(prompts.values())) < 2:
        return {}
    if "unknown" in unknown:  # It prints any value, but its model has learnt only the usual ones.
        return {
            _SPELLINGS[word]: word for word in prompts if word in _USUAL_LEVELS or word in literals
        }
    known = [word for word, text in prompts.items() if text != unknown or word in literals]
    # If other values fall back on a level that the template does not name, it may be any of them.
    if unknown and unknown not in map(prompts.get, known):
        known = list(prompts)
    return {_SPELLINGS[word]: word for word in known}


def _nearest(effort: str, levels: Mapping[str, str]) -> str:
    """Of two that are equally near, the higher. Only "none" itself turns thinking off."""

    def distance(level: str) -> tuple[bool, int, int]:
        steps = EFFORTS.index(level) - EFFORTS.index(effort)
        return level == "none" and steps != 0, abs(steps), -steps

    return levels[min(levels, key=distance)]
