"""Fits each turn with calls, together with its results, to a format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import takewhile
from typing import NamedTuple

from tokenwire_server.chat.conversation import INSTRUCTION_ROLES, CallsWriter, Message
from tokenwire_server.chat.probes import probe_call
from tokenwire_server.prompts.history.call_ids import IdRule, find_id_rule, unused_id
from tokenwire_server.prompts.history.joining import joined
from tokenwire_server.prompts.history.pairing import Round, find_rounds
from tokenwire_server.prompts.history.trials import (
    CALLS,
    RESULT,
    Outline,
    Trials,
    label,
    labels_of,
    sample,
)

NO_RESULT = "(no result)"
_THOUGHT = "probe-thought"

Repair = Callable[[list[Message]], list[Message]]
"""Rewrites a message with calls, and the results that follow it in the calls' order."""


class _Shape(NamedTuple):
    """All about a turn that decides whether a format can show it."""

    is_first: bool
    has_several_calls: bool
    has_results: bool
    lacks_results: bool
    has_text: bool
    has_thought: bool
    later: Outline
    """Whether an answer or a question comes later, since formats rewrite a turn that is old."""


class RoundFitter:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._id_rule: Callable[[], IdRule] = cache(lambda: find_id_rule(trials))
        self._repairs_for = cache(self._find_repairs)

    def fit(self, messages: Sequence[Message], write_calls: CallsWriter) -> list[Message]:
        """Calls that the format cannot show become text, which `write_calls` writes."""
        rounds = find_rounds(messages)
        paired = {index for round in rounds.values() for index in round.results}
        last_question, last_answer = _last_question_and_answer(messages)
        id_rule, taken = self._id_rule(), set[str]()
        fitted: list[Message] = []
        count = 0
        for index, message in enumerate(messages):
            if index in paired:
                continue
            if not message.calls:
                fitted.append(message)
                continue
            ids = _ids_of(message, id_rule, count, taken)
            count += len(ids)
            turn = _turn(messages, index, rounds[index], ids)
            later = ("assistant",) * (last_answer > index) + ("user",) * (last_question > index)
            if not later and len(turn) == 1 and index < len(messages) - 1:
                later = ("user",)  # An unanswered call that anything follows is no longer open.
            shape = _Shape(
                count == len(ids),
                len(ids) > 1,
                len(turn) > 1,
                len(turn) <= len(ids),
                message.content != "" and any(message.texts),
                bool(message.reasoning),
                later,
            )
            if (repairs := self._repairs_for(shape)) is None:
                turn[0] = replace(turn[0], calls_writer=write_calls)
            fitted += _apply(repairs, turn) if repairs else turn
        return fitted

    def _find_repairs(self, shape: _Shape) -> Sequence[Repair] | None:
        """The fewest changes after which nothing of such a turn is lost. None if none will do."""
        turn, later = _sample_turn(shape), sample(shape.later, first=5)
        earlier = sample(("user",) if shape.is_first else ("user", CALLS, RESULT), first=7)
        plain = _sample_turn(shape._replace(has_several_calls=False, has_text=False))
        thought = [_THOUGHT] if _THOUGHT in self._trials.text([*earlier, *plain, *later]) else []
        wanted = [*labels_of(turn), *thought]
        options: list[Sequence[Repair]] = [
            [*for_results, *for_calls, *for_text]
            for for_text in ([], [_text_apart], [_text_as_reasoning])
            for for_results in ([], [_with_every_result])
            for for_calls in ([], [_one_call_to_a_turn])
            if for_text != [_text_as_reasoning] or (thought and shape.has_text)
        ]
        if shape.later and (when_new := self._repairs_for(shape._replace(later=()))) is not None:
            options.insert(0, when_new)  # The turn then stays as an earlier prompt had it.
        # Which role may follow a result or a call is for the roles' own repairs to say.
        others = [("assistant", "user"), ("user",)] if later else []
        endings = [later, *(sample(outline, first=5) for outline in others)]
        for repairs in options:
            if _misplaces_results(repairs, shape):
                continue
            for ending in endings:
                text = self._trials.text([*earlier, *_apply(repairs, turn), *ending])
                if text and all(part in text for part in wanted):
                    return repairs
                if text:
                    break
        return None


def _misplaces_results(repairs: Sequence[Repair], shape: _Shape) -> bool:
    """Calls that are split must each get a result, or two of the assistant's turns would meet."""
    is_split = _one_call_to_a_turn in repairs and _with_every_result not in repairs
    return is_split and shape.lacks_results and shape.has_results


def _apply(repairs: Sequence[Repair], turn: list[Message]) -> list[Message]:
    return reduce(lambda repaired, repair: repair(repaired), repairs, turn)


def _sample_turn(shape: _Shape) -> list[Message]:
    calls = [probe_call(number) for number in range(1, 2 + shape.has_several_calls)]
    thought = _THOUGHT if shape.has_thought else None
    calling = Message("assistant", label(0) * shape.has_text, calls=calls, reasoning=thought)
    answered = calls[: 1 if shape.lacks_results else None] if shape.has_results else []
    results = (Message("tool", label(n), call_id=call.id) for n, call in enumerate(answered, 1))
    return [calling, *results]


def _last_question_and_answer(messages: Sequence[Message]) -> tuple[int, int]:
    question = answer = -1
    for index in reversed(range(len(messages))):
        message = messages[index]
        # An instruction may become a user's message, but not straight after a result.
        is_note = message.role in INSTRUCTION_ROLES and messages[index - 1].role == "assistant"
        if message.role == "user" or is_note:
            question = max(question, index)
        elif message.role == "assistant" and not message.calls:
            answer = max(answer, index)
        if question >= 0 and answer >= 0:
            break
    return question, answer


def _ids_of(calling: Message, rule: IdRule, count: int, taken: set[str]) -> list[str]:
    """`taken` has the ids of the `count` earlier calls, and gets these too."""
    ids: dict[str, None] = {}
    for number, call in enumerate(calling.calls, count):
        call_id = rule(call, number, taken)
        call_id = unused_id(call_id, taken) if call_id in ids else call_id
        ids[call_id] = None
        taken.add(call_id)
    return list(ids)


def _turn(messages: Sequence[Message], index: int, round: Round, ids: list[str]) -> list[Message]:
    """The message with these ids, and a result for each call up to the last that has one.

    Most formats show no ids, so only its position says which call a result answers.
    """
    calling = messages[index]
    if ids != [call.id for call in calling.calls]:
        calls = [replace(call, id=new) for call, new in zip(calling.calls, ids, strict=True)]
        calling = replace(calling, calls=calls)
    count = len(ids) - sum(1 for _ in takewhile(lambda found: not found, reversed(round.answers)))
    turn = [calling]
    for call_id, answer in zip(ids[:count], round.answers, strict=False):
        result = messages[answer[0]] if answer else Message("tool", NO_RESULT)
        if len(answer) > 1:
            result = joined([messages[n] for n in answer], like=result)
        turn.append(result if result.call_id == call_id else replace(result, call_id=call_id))
    return turn


def _with_every_result(turn: list[Message]) -> list[Message]:
    unanswered = turn[0].calls[len(turn) - 1 :]
    return [*turn, *(Message("tool", NO_RESULT, call_id=call.id) for call in unanswered)]


def _one_call_to_a_turn(turn: list[Message]) -> list[Message]:
    """Makes a turn of each call, followed by its result. The first keeps the text."""
    calling, *results = turn
    split = []
    for position, call in enumerate(calling.calls):
        split.append(replace(_silent(calling) if position else calling, calls=[call]))
        split += results[position : position + 1]
    return split


def _text_apart(turn: list[Message]) -> list[Message]:
    """Makes the text before the calls a message of its own."""
    calling, *rest = turn
    return [replace(calling, calls=()), _silent(calling), *rest]


def _silent(calling: Message) -> Message:
    return Message("assistant", "", calls=calling.calls, origins=calling.origins)


def _text_as_reasoning(turn: list[Message]) -> list[Message]:
    """For a format in which a text of its own would end the turn, and so drop its reasoning."""
    calling, *rest = turn
    reasoning = "\n\n".join([calling.reasoning or "", *calling.texts])
    return [replace(calling, content="", reasoning=reasoning), *rest]
