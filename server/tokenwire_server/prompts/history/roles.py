"""Fits the order of roles to a format. What becomes of a message depends on its neighbours alone,
so that a longer history keeps the start of the shorter one's prompt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from tokenwire_server.chat.conversation import INSTRUCTION_ROLES, Message, TextPart
from tokenwire_server.prompts.history.joining import joined
from tokenwire_server.prompts.history.trials import CALLS, RESULT, Outline, Trials, label, sample

_RESULT_HEADING = "Tool result:"
_QUESTION: Outline = ("user",)
_ANSWER: Outline = ("user", "assistant")
_CALLING: Outline = ("user", CALLS)
_ANSWERED: Outline = ("user", CALLS, RESULT)
_OLD_ROUND: Outline = (*_ANSWERED, "assistant", "user")
# The shortest history that ends with a message of each kind.
_CONTEXTS = {"user": _QUESTION, "assistant": _ANSWER, CALLS: _CALLING, RESULT: _ANSWERED}
_ALWAYS_SHOWN = {
    *((_QUESTION, "assistant"), (_QUESTION, CALLS), (_ANSWER, "user")),
    *((_CALLING, RESULT), (_ANSWERED, RESULT), (_ANSWERED, "assistant"), (_ANSWERED, CALLS)),
}
# What may follow a message of each kind, up to where the model is asked again.
_ENDINGS: dict[str, list[Outline]] = {
    "assistant": [("user",)],
    CALLS: [(RESULT,), (RESULT, "assistant", "user")],
}
_USUAL_ENDINGS: list[Outline] = [(), ("assistant", "user")]


class _Step(Enum):
    KEEP = auto()
    AS_SYSTEM = auto()
    AS_USER = auto()
    JOIN = auto()
    """It goes at the end of the message before it."""
    AFTER_EMPTY_TURN = auto()
    """An empty message of the other speaker goes before it."""


class StrayResultError(Exception):
    """The format has results only after their calls, and this one answers none."""

    def __init__(self, result: Message) -> None:
        self.result = result


class _Place(NamedTuple):
    """All about a message that decides whether a format can show it where it stands."""

    context: Outline
    """The shortest history that a format treats like the one before the message."""
    kind: str
    has_instructions: bool
    """The history begins with some."""
    user_follows: bool
    """It is an instruction, and the next message that is none is a user's."""


class RoleFitter:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._step_for = cache(self._find_step)

    def fit(self, messages: Sequence[Message], has_instructions: bool) -> list[Message]:
        """`messages` follow any leading instructions, and each turn's results follow that turn."""
        runs: list[list[Message]] = []  # Each becomes one message.
        context: Outline = ()
        open_calls, follower, has_text_calls = 0, 0, False
        for index, message in enumerate(messages):
            kind = message.role
            if kind == "tool" and open_calls:
                kind, open_calls = RESULT, open_calls - 1
            elif message.calls and not message.calls_writer:
                kind, open_calls, has_text_calls = CALLS, len(message.calls), False
            else:
                open_calls, has_text_calls = 0, has_text_calls or bool(message.calls)
            if (context, kind) in _ALWAYS_SHOWN:
                runs.append([message])
                context = _CONTEXTS[kind]
                continue
            follower = max(follower, index)
            while follower < len(messages) and messages[follower].role in INSTRUCTION_ROLES:
                follower += 1
            user_follows = index < follower < len(messages) and messages[follower].role == "user"
            place = _Place(context, kind, has_instructions, user_follows)
            if kind == "tool" and not has_text_calls and self._refuses_stray(place):
                raise StrayResultError(message)
            context = self._add(runs, place, message)
        return [run[0] if len(run) == 1 else joined(run, like=run[0]) for run in runs]

    def _add(self, runs: list[list[Message]], place: _Place, message: Message) -> Outline:
        """Adds the message in a way that the format shows, and returns the new context."""
        step, kind = self._step_for(place), place.kind
        if step is _Step.AS_USER:
            return self._add(runs, _for_user(place), _as_user(message))
        if step is _Step.JOIN and not runs[-1][-1].calls:
            runs[-1].append(message)
            return _CALLING if kind == CALLS else place.context
        if step in (_Step.AFTER_EMPTY_TURN, _Step.JOIN):
            runs.append([self._empty_turn_before(kind, len(runs))])
        if step is _Step.AS_SYSTEM:
            kind, message = "system", replace(message, role="system")
        runs.append([message])
        return _after(place.context, kind)

    def _empty_turn_before(self, kind: str, position: int) -> Message:
        if kind == "user":
            return Message("assistant", self._trials.empty_answer)
        # Some templates write the tools before each message that equals the last question.
        return Message("user", "", name=None if self._trials.shows_names else f"turn{position}")

    def _refuses_stray(self, place: _Place) -> bool:
        """Whether the format has a role for results, but not for one that answers no call."""
        return self._step_for(place) is not _Step.KEEP and self._trials.shows(sample(_ANSWERED))

    def _find_step(self, place: _Place) -> _Step:
        """The first step that works. If none does, the format's own refusal will say why."""
        if not place.context:  # The opening has repairs of its own, but none for a result.
            is_shown = place.kind != "tool" or self._trials.shows(sample(("tool", "user")))
            return _Step.KEEP if is_shown else _Step.AS_USER
        steps = _steps_to_try(place.context, place.kind)
        return next((step for step in steps if self._works(step, place)), _Step.KEEP)

    def _works(self, step: _Step, place: _Place) -> bool:
        context, kind = place.context, place.kind
        if step is _Step.AS_USER:
            return RESULT not in context or kind == "tool" or self._may_ask_after_result(place)
        *earlier, message = sample((*context, kind), first=1)
        if step is _Step.JOIN:
            messages = [*earlier[:-1], joined([earlier[-1], message], like=earlier[-1])]
        elif step is _Step.AFTER_EMPTY_TURN:
            messages = [*earlier, self._empty_turn_before(kind, 0), message]
        else:
            role = "system" if step is _Step.AS_SYSTEM else message.role
            messages = [*earlier, replace(message, role=role)]
        outlines = _ENDINGS.get(kind, _USUAL_ENDINGS)
        if place.user_follows and (step is not _Step.JOIN or context[-1] in INSTRUCTION_ROLES):
            outlines = [_QUESTION, (*_ANSWER, "user")]
        if CALLS in (*context, kind) and not self._trials.shows(sample(_OLD_ROUND)):
            outlines = outlines[:1]  # Such a round becomes text once it is old.
        endings = [sample(outline, first=len(context) + 2) for outline in outlines]
        # A format may take the first instruction for its system text, wherever that stands.
        lead = sample(("system",) * (place.has_instructions and kind in INSTRUCTION_ROLES))
        samples = ([*messages, *ending] for ending in endings)
        shows = self._trials.shows_in_order
        if not all(shows(each) or (lead and shows([*lead, *each])) for each in samples):
            return False
        if kind not in INSTRUCTION_ROLES or step is _Step.JOIN:
            return True
        # Some formats write instructions of their own unless the history has some, anywhere.
        ending = endings[-1 if place.user_follows else 0]
        return self._keeps_start(place, earlier, messages[-1], ending)

    def _may_ask_after_result(self, place: _Place) -> bool:
        *earlier, question = sample((*_ANSWERED, "user"), first=1)
        is_kept = self._keeps_start(place, earlier, question, ending=[])
        return is_kept and self._step_for(_for_user(place)) is _Step.KEEP

    def _keeps_start(
        self, place: _Place, earlier: list[Message], note: Message, ending: list[Message]
    ) -> bool:
        """Whether the note leaves the prompt before it as it was, with a tool loop's thoughts."""
        before = sample(("system",) * place.has_instructions)
        before += [replace(m, reasoning="probe-thought") if m.calls else m for m in earlier]
        results = [n for n, message in enumerate(earlier, 1) if message.role == "tool"]
        without, last = [*before, *ending], label(max(results, default=1))
        noted = [*before, note, *ending]
        return not self._trials.text(without) or self._trials.start_alike(without, noted, last)


def _for_user(place: _Place) -> _Place:
    return place._replace(kind="user", user_follows=False)


def _steps_to_try(context: Outline, kind: str) -> Iterator[_Step]:
    yield _Step.KEEP
    if kind == "developer":
        yield _Step.AS_SYSTEM
    if kind == "tool" or kind in INSTRUCTION_ROLES:
        yield _Step.AS_USER
    else:
        if context[-1] == ("assistant" if kind == CALLS else kind):
            yield _Step.JOIN
        yield _Step.AFTER_EMPTY_TURN
    are_instructions = context[-1] in INSTRUCTION_ROLES and kind in INSTRUCTION_ROLES
    if are_instructions or (context[-1] in (RESULT, "tool") and kind not in ("assistant", CALLS)):
        yield _Step.JOIN


def _after(context: Outline, kind: str) -> Outline:
    """The shortest history that a format treats like `context` followed by such a message."""
    if kind in _CONTEXTS:
        return _CONTEXTS[kind]
    spoken = context[:-1] if context and context[-1] not in _CONTEXTS else context
    return (*(spoken or _ANSWER), kind)


def _as_user(message: Message) -> Message:
    content = message.content
    if message.role == "tool":
        heading = TextPart(_RESULT_HEADING)
        content = f"{heading.text}\n{content}" if isinstance(content, str) else [heading, *content]
    return Message("user", content, origins=message.origins)
