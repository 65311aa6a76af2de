"""Rearranges a conversation, where it must, so that a format shows all of it and shows it rightly.

Formats drop or refuse what they did not foresee, often in silence. What one can show is found by
rendering samples, and a conversation that it can show is left as it is.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Call, Conversation, Message, TextPart
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_TOOL,
    PROBE_USER,
    SampleRenderer,
    probe_answer,
    probe_call,
    probe_question,
    probe_round,
)

Messages = Sequence[Message]
Repair = Callable[[Messages], Messages]
"""Rewrites an assistant's message with calls, together with the results that follow it."""
_INSTRUCTIONS = ("system", "developer")
_TEXT, _THOUGHT = "probe-text", "probe-thought"
_LABEL = re.compile(r"probe-\d+-text")


@dataclass(frozen=True)
class Repairs:
    """What a format needs done to a conversation. A repair is None if it is not needed."""

    leading_instructions: frozenset[tuple[str, bool]]
    """The roles in which it shows one instruction at the start, without and with tools."""
    refuses_empty_answer: bool
    for_any_call: Repair | None
    for_answered_calls: Repair | None
    """This and the next are for a message with several calls."""
    for_unanswered_calls: Repair | None
    for_text: Repair | None
    """This and the next are for what a message says beside its calls."""
    for_thought_and_text: Repair | None


def _find_repairs(write: SampleRenderer[str]) -> Repairs:
    calling = Message("assistant", "", calls=[PROBE_CALL])
    # Some formats never show reasoning, and that is by design.
    shows_reasoning = write.shows(probe_round(replace(calling, reasoning=_THOUGHT)), _THOUGHT)

    def needed(sample: Message, *repairs: Repair, answered: bool = True) -> Repair | None:
        """If the format loses a part of the sample, the first repair after which it loses none."""
        question, *turn = probe_round(sample).messages[: None if answered else 2]
        parts = [*sample.texts, *(call.arguments["key"] for call in sample.calls)]
        if sample.reasoning and shows_reasoning:
            parts.append(sample.reasoning)

        def shows(messages: Messages) -> bool:
            chat = Conversation([question, *messages], [PROBE_TOOL], add_generation_prompt=answered)
            return write.shows(chat, *parts)

        if shows(turn):
            return None
        return next((repair for repair in repairs if shows(repair(turn))), None)

    empty, blank = (write(probe_answer(Message("assistant", text))) for text in ("", " "))
    shows_tools = write.shows(probe_question(), PROBE_TOOL.name)
    both = replace(calling, calls=[PROBE_CALL, probe_call(2)])
    talking = replace(calling, content=_TEXT)
    thinking = replace(talking, reasoning=_THOUGHT)
    return Repairs(
        leading_instructions=frozenset(
            (role, bool(tools))
            for role in _INSTRUCTIONS
            for tools in ([], [PROBE_TOOL])
            if _shows_instructions(write, Conversation([Message(role, ""), PROBE_USER], tools))
        ),
        refuses_empty_answer=bool(blank) and not empty,
        for_any_call=needed(calling, _calls_as_text) if shows_tools else None,
        for_answered_calls=needed(both, _one_call_to_a_turn),
        for_unanswered_calls=needed(both, _one_call_to_a_turn, answered=False),
        for_text=needed(talking, _text_apart),
        for_thought_and_text=needed(thinking, _text_apart, _text_as_reasoning),
    )


class HistoryFitter:
    def __init__(self, write: SampleRenderer[str]) -> None:
        self._shows_instructions = partial(_shows_instructions, write)
        self.repairs = _find_repairs(write)

    def fit(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        if self.repairs.refuses_empty_answer and any(map(_is_empty_answer, messages[:-1])):
            # A reply that was cut off while thinking has no text, and must not block the chat.
            earlier = (
                replace(message, content=" ") if _is_empty_answer(message) else message
                for message in messages[:-1]
            )
            messages = [*earlier, messages[-1]]
            conversation = replace(conversation, messages=messages)
        if any(message.calls for message in messages):
            turns = list(_turns(messages))
            fitted = (
                self._fit_calls(turn, turn is turns[-1]) if turn[0].calls else turn
                for turn in turns
            )
            messages = list(chain.from_iterable(fitted))
            conversation = replace(conversation, messages=messages)
        places = [index for index, message in enumerate(messages) if message.role in _INSTRUCTIONS]
        is_usual = (
            places == [0]
            and (messages[0].role, bool(conversation.tools)) in self.repairs.leading_instructions
        )
        if not places or is_usual:
            return conversation
        options = (replace(conversation, messages=option) for option in _arrangements(messages))
        # If none works, the fault is elsewhere, and the format's own refusal will say where.
        return next(filter(self._shows_instructions, options), conversation)

    def _fit_calls(self, turn: Messages, is_last: bool) -> Messages:
        calling, *results = turn = _results_in_call_order(turn)
        repairs = self.repairs
        if repairs.for_any_call:
            return repairs.for_any_call(turn)
        split = repairs.for_answered_calls if results else repairs.for_unanswered_calls
        if split and len(calling.calls) > 1:
            # This also keeps the number of messages within twice what the caller sent.
            if len(results) < len(calling.calls) and not is_last:
                raise InvalidRequestError(
                    f"has a turn with {len(calling.calls)} calls and {len(results)} results; the "
                    "model's format can show several calls only with a result for each",
                    field="messages",
                )
            turn = split(turn)
        repair = repairs.for_thought_and_text if calling.reasoning else repairs.for_text
        return repair(turn) if repair and any(calling.texts) else turn


def _shows_instructions(write: SampleRenderer[str], conversation: Conversation) -> bool:
    """Renders the conversation's outline, with a short label in the place of each text."""
    labels = [f"probe-{index}-text" for index in range(len(conversation.messages))]
    outline = [
        Message(
            message.role,
            label if any(message.texts) or message.role != "assistant" else "",
            calls=[Call(call.id, call.name, {}, "{}") for call in message.calls],
            call_id=message.call_id,
        )
        for label, message in zip(labels, conversation.messages, strict=True)
    ]
    tools = [PROBE_TOOL] if conversation.tools else []
    text = write(replace(conversation, messages=outline, tools=tools))
    shown = set(_LABEL.findall(text))
    return bool(text) and all(
        message.content in shown for message in outline if message.role in _INSTRUCTIONS
    )


def _is_empty_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls and not any(message.texts)


def _turns(messages: Messages) -> Iterator[list[Message]]:
    """Each message together with the tool results that follow it."""
    turn: list[Message] = []
    for message in messages:
        if turn and message.role != "tool":
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _answered_calls(turn: Messages) -> list[int] | None:
    """For each result, the position of its call. None if some result answers none of them."""
    waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for position, call in enumerate(turn[0].calls):
        waiting[call.id].append(position)
    try:
        return [waiting[result.call_id].popleft() for result in turn[1:]]
    except IndexError:
        return None


def _results_in_call_order(turn: Messages) -> Messages:
    """Most formats show no ids, so only its position says which call a result answers."""
    if len(turn) < 3 or (positions := _answered_calls(turn)) is None:
        return turn
    by_position = dict(zip(positions, turn[1:], strict=True))
    return [turn[0], *(by_position[position] for position in sorted(positions))]


def _one_call_to_a_turn(turn: Messages) -> Messages:
    """Makes a turn of each call, followed by its result. The first keeps the text."""
    calling, *results = turn
    by_position = dict(zip(_answered_calls(turn) or range(len(results)), results, strict=True))
    split = []
    for position, call in enumerate(calling.calls):
        split.append(replace(Message("assistant", "") if position else calling, calls=[call]))
        if position in by_position:
            split.append(by_position.pop(position))
    return [*split, *by_position.values()]


def _text_apart(turn: Messages) -> Messages:
    """Makes the text before the calls a message of its own."""
    calling, *rest = turn
    return [replace(calling, calls=()), Message("assistant", "", calls=calling.calls), *rest]


def _text_as_reasoning(turn: Messages) -> Messages:
    """For a format in which a text of its own would end the turn, and so drop its reasoning."""
    calling, *rest = turn
    reasoning = "\n\n".join([calling.reasoning or "", *calling.texts])
    return [replace(calling, content="", reasoning=reasoning), *rest]


def _calls_as_text(turn: Messages) -> Messages:
    """For a format that cannot write a call. Its model is forced to call in this JSON form."""
    calling, *results = turn
    calls = [{"name": call.name, "arguments": call.arguments} for call in calling.calls]
    text = "\n".join([*filter(None, calling.texts), json.dumps(calls, ensure_ascii=False)])
    return [replace(calling, content=text, calls=()), *results]


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """Places for the system and developer messages, from the least change to the most."""
    yield messages
    leading = list(takewhile(lambda message: message.role in _INSTRUCTIONS, messages))
    if len(leading) > 1:
        yield [_merged(leading[0].role, leading), *messages[len(leading) :]]
    instructions = [message for message in messages if message.role in _INSTRUCTIONS]
    rest = [message for message in messages if message.role not in _INSTRUCTIONS]
    yield [_merged("system", instructions), *rest]
    if rest and rest[0].role == "user":
        yield [replace(_merged("user", [*instructions, rest[0]]), name=rest[0].name), *rest[1:]]


def _merged(role: str, messages: Messages) -> Message:
    """Only the last of the messages can have images."""
    if isinstance(parts := messages[-1].content, list) and messages[-1].images:
        opening = "".join(_merged(role, messages[:-1]).texts)
        return Message(role, [TextPart(f"{opening}\n\n"), *parts] if opening else parts)
    texts = ("\n".join(message.texts) for message in messages)
    return Message(role, "\n\n".join(filter(None, texts)))
