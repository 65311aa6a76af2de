"""Rearranges a conversation, where it must, so that a format shows all of it and shows it rightly.

Formats drop or refuse what they did not foresee, often in silence. What one can show is found by
rendering samples, and a conversation that it can show is left as it is.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, takewhile

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Call, Conversation, Message, TextPart
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_TOOL,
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


class HistoryFitter:
    def __init__(self, write: Callable[[Conversation], str]) -> None:
        """`write` renders a conversation as it is given, or returns "" if the format refuses it."""
        self._write = write
        self._lone_instructions = {
            (role, bool(tools))
            for role in _INSTRUCTIONS
            for tools in ([], [PROBE_TOOL])
            if self._shows_instructions(
                Conversation([Message(role, ""), Message("user", "")], tools)
            )
        }
        hi = Message("user", "Hi")
        silent, blank = (
            write(Conversation([hi, Message("assistant", text), hi])) for text in ("", " ")
        )
        self._refuses_silence = bool(blank) and not silent
        calling = Message("assistant", "", calls=[PROBE_CALL])
        offers_tools = PROBE_TOOL.name in write(probe_question())
        self._calls_as_text = offers_tools and self._repair(calling, _calls_as_text)
        both = replace(calling, calls=[PROBE_CALL, probe_call(2)])
        self._split_answered = self._repair(both, _one_call_to_a_turn)
        self._split_unanswered = self._repair(both, _one_call_to_a_turn, answered=False)
        # Some formats never show reasoning, and that is by design.
        self._shows_reasoning = _THOUGHT in write(probe_round(replace(calling, reasoning=_THOUGHT)))
        talking = replace(calling, content=_TEXT)
        self._text_repair = self._repair(talking, _text_apart)
        thinking = replace(talking, reasoning=_THOUGHT)
        self._thinking_text_repair = self._repair(thinking, _text_apart, _text_as_reasoning)

    def fit(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        if self._refuses_silence and any(map(_is_silent, messages[:-1])):
            # A reply that was cut off while thinking has no text, and must not block the chat.
            earlier = (
                replace(message, content=" ") if _is_silent(message) else message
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
            and (messages[0].role, bool(conversation.tools)) in self._lone_instructions
        )
        if not places or is_usual:
            return conversation
        options = (replace(conversation, messages=option) for option in _arrangements(messages))
        # If none works, the fault is elsewhere, and the format's own refusal will say where.
        return next(filter(self._shows_instructions, options), conversation)

    def _fit_calls(self, turn: Messages, is_last: bool) -> Messages:
        calling, *results = turn = _results_in_call_order(turn)
        if self._calls_as_text:
            return self._calls_as_text(turn)
        split = self._split_answered if results else self._split_unanswered
        if split and len(calling.calls) > 1:
            # This also keeps the number of messages within twice what the caller sent.
            if len(results) < len(calling.calls) and not is_last:
                raise InvalidRequestError(
                    f"has a turn with {len(calling.calls)} calls and {len(results)} results; the "
                    "model's format can show several calls only with a result for each",
                    field="messages",
                )
            turn = split(turn)
        repair = self._thinking_text_repair if calling.reasoning else self._text_repair
        return repair(turn) if repair and any(calling.texts) else turn

    def _repair(self, sample: Message, *repairs: Repair, answered: bool = True) -> Repair | None:
        """If the format loses a part of the sample, the first repair after which it loses none."""
        question, *turn = probe_round(sample).messages[: None if answered else 2]
        parts = [*sample.texts, *(call.arguments["key"] for call in sample.calls)]
        if sample.reasoning and self._shows_reasoning:
            parts.append(sample.reasoning)

        def shows(messages: Messages) -> bool:
            candidate = Conversation(
                [question, *messages], [PROBE_TOOL], add_generation_prompt=answered
            )
            text = self._write(candidate)
            return all(part in text for part in parts)

        if shows(turn):
            return None
        return next((repair for repair in repairs if shows(repair(turn))), None)

    def _shows_instructions(self, conversation: Conversation) -> bool:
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
        text = self._write(replace(conversation, messages=outline, tools=tools))
        shown = set(_LABEL.findall(text))
        return bool(text) and all(
            message.content in shown for message in outline if message.role in _INSTRUCTIONS
        )


def _is_silent(message: Message) -> bool:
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
    """For a format with no way to write a call: the JSON array in which such a model is made to."""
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
