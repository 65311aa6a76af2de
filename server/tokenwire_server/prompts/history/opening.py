"""Fits the start of a history to a format: its instructions, and whoever speaks first."""

from collections.abc import Callable, Sequence
from functools import cache

from tokenwire_server.chat.conversation import Message
from tokenwire_server.prompts.history.joining import joined
from tokenwire_server.prompts.history.trials import CALLS, RESULT, Outline, Trials, sample

Arrangement = Callable[[Sequence[Message], Sequence[Message]], list[Message]]
"""Makes a history of the leading instructions and the other messages."""
_SYSTEM = Message("system", "")
_MOST_ROLES = 3  # No format looks further into the instructions, and the cache must stay small.


class OpeningFitter:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._repairs_for = cache(self._find_repairs)

    def fit(self, instructions: Sequence[Message], rest: list[Message]) -> list[Message]:
        roles = [message.role for message in instructions]
        leading = (*roles[:_MOST_ROLES], *sorted({*roles[_MOST_ROLES:]}))
        opener, arrange = self._repairs_for(leading, _outline(rest), _ending(rest))
        return arrange(instructions, [*opener, *rest] if opener else rest)

    def _find_repairs(
        self, leading: Outline, rest: Outline, ending: Outline
    ) -> tuple[list[Message], Arrangement]:
        """A user's turn to put first, if one is needed, and where the instructions go."""
        # Some formats show the instructions only in a user's message that ends the history.
        if leading and rest[-1:] == ("user",) and self._trials.shows(sample(("user", *ending))):
            rest += ending
        instructions, others = sample(leading), sample(rest, len(leading))
        openers = [[], [Message("user", "")], [Message("user", " ")]]
        for opener in openers[: 1 if rest[:1] == ("user",) else None]:
            for arrange in (_as_given, _joined, _joined_as_system, _before_the_question):
                messages = arrange(instructions, [*opener, *others])
                if self._trials.shows(messages) and self._trials.keeps_tools(messages):
                    return opener, arrange
        return [], _as_given  # The fault is elsewhere, and the format's refusal will say where.


def _outline(rest: Sequence[Message]) -> Outline:
    """The shortest history that a format treats like this one."""
    if not rest:
        return ()
    if (first := rest[0]).role == "user":
        return ("user",)
    # Some formats leave out an answer with no text, and then the calls after it come first.
    spoken = next((m for m in rest if m.role != "assistant" or m.calls or m.has_text), first)
    is_calling = spoken.calls and not spoken.calls_writer
    start = (CALLS, RESULT, "assistant") if is_calling else (first.role,)
    if any(message.role == "user" for message in rest):
        return (*start, "user")
    is_answered = any(m.role == "assistant" and not m.calls for m in rest[1:])
    return start if is_answered else start[:2]


def _ending(rest: Sequence[Message]) -> Outline:
    """What stands for the messages after the last of the user's."""
    role = rest[-1].role if rest else "user"
    return {"tool": (CALLS, RESULT), "assistant": ("assistant",)}.get(role, ())


def _as_given(instructions: Sequence[Message], rest: Sequence[Message]) -> list[Message]:
    return [*instructions, *rest]


def _joined(instructions: Sequence[Message], rest: Sequence[Message]) -> list[Message]:
    return [joined(instructions, like=instructions[0]), *rest] if instructions else list(rest)


def _joined_as_system(instructions: Sequence[Message], rest: Sequence[Message]) -> list[Message]:
    return [joined(instructions, like=_SYSTEM), *rest] if instructions else list(rest)


def _before_the_question(instructions: Sequence[Message], rest: Sequence[Message]) -> list[Message]:
    if not instructions or not rest or rest[0].role != "user":
        return [*instructions, *rest]
    return [joined([*instructions, rest[0]], like=rest[0]), *rest[1:]]
