"""Rearranges a conversation, where it must, so that a format shows all of it and shows it rightly.

Formats drop or refuse what they did not foresee, often in silence. What one can show is found by
rendering samples, and a conversation that it can show is left as it is.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from tokenwire_server.chat.conversation import Call, Conversation, Message
from tokenwire_server.chat.probes import PROBE_TOOL, probe_call, probe_round

Messages = Sequence[Message]
_INSTRUCTIONS = ("system", "developer")
_TEXT = "probe-text"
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
        first, second = probe_call(1), probe_call(2)
        offers_tools = PROBE_TOOL.name in write(Conversation([Message("user", "Hi")], [PROBE_TOOL]))
        self._calls_as_text = offers_tools and self._needs(
            _calls_as_text, Message("assistant", "", calls=[first])
        )
        both = Message("assistant", "", calls=[first, second])
        self._one_call_to_a_turn = self._needs(_one_call_to_a_turn, both)
        self._text_apart = {
            bool(reasoning): self._needs(
                _text_apart, Message("assistant", _TEXT, calls=[first], reasoning=reasoning)
            )
            for reasoning in (None, "Hm.")
        }

    def fit(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        if any(message.calls for message in messages):
            messages = [own for turn in _turns(messages) for own in self._fit_calls(turn)]
            conversation = replace(conversation, messages=messages)
        places = [index for index, own in enumerate(messages) if own.role in _INSTRUCTIONS]
        is_usual = (
            places == [0]
            and (messages[0].role, bool(conversation.tools)) in self._lone_instructions
        )
        if not places or is_usual:
            return conversation
        options = (replace(conversation, messages=own) for own in _arrangements(messages))
        # If none works, the fault is elsewhere, and the format's own refusal will say where.
        return next(filter(self._shows_instructions, options), conversation)

    def _fit_calls(self, turn: Messages) -> Messages:
        if not turn[0].calls:
            return turn
        turn = _results_in_call_order(turn)
        if self._calls_as_text:
            return _calls_as_text(turn)
        if self._one_call_to_a_turn:
            turn = _one_call_to_a_turn(turn)
        return _text_apart(turn) if self._text_apart[bool(turn[0].reasoning)] else turn

    def _needs(self, repair: Callable[[Messages], Messages], sample: Message) -> bool:
        """Whether the format loses a part of the sample turn, and loses none after the repair."""
        question, *turn = probe_round(sample).messages
        parts = [*sample.texts, *(call.arguments["key"] for call in sample.calls)]

        def shows(messages: Messages) -> bool:
            text = self._write(Conversation([question, *messages], [PROBE_TOOL]))
            return all(part in text for part in parts)

        return not shows(turn) and shows(repair(turn))

    def _shows_instructions(self, conversation: Conversation) -> bool:
        """Renders the conversation's outline, with a short label in the place of each text."""
        labels = [f"probe-{index}-text" for index in range(len(conversation.messages))]
        outline = [
            Message(
                own.role,
                label if any(own.texts) or own.role != "assistant" else "",
                calls=[Call(call.id, call.name, {}, "{}") for call in own.calls],
                call_id=own.call_id,
            )
            for label, own in zip(labels, conversation.messages, strict=True)
        ]
        tools = [PROBE_TOOL] if conversation.tools else []
        text = self._write(replace(conversation, messages=outline, tools=tools))
        shown = set(_LABEL.findall(text))
        return bool(text) and all(
            own.content in shown for own in outline if own.role in _INSTRUCTIONS
        )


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
    if (positions := _answered_calls(turn)) is None:
        return turn
    by_position = dict(zip(positions, turn[1:], strict=True))
    return [turn[0], *(by_position[position] for position in sorted(positions))]


def _one_call_to_a_turn(turn: Messages) -> Messages:
    """Makes a turn of each call, followed by its result. The first keeps the text."""
    calling, *results = turn
    if len(calling.calls) < 2 or not results:
        return turn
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
    if not any(calling.texts):
        return turn
    return [replace(calling, calls=()), Message("assistant", "", calls=calling.calls), *rest]


def _calls_as_text(turn: Messages) -> Messages:
    """For a format with no way to write a call: the JSON array in which such a model is made to."""
    calling, *results = turn
    calls = [{"name": call.name, "arguments": call.arguments} for call in calling.calls]
    text = "\n".join([*filter(None, calling.texts), json.dumps(calls, ensure_ascii=False)])
    return [replace(calling, content=text, calls=()), *results]


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """Places for the system and developer messages, from the least change to the most."""
    yield messages
    leading = list(takewhile(lambda own: own.role in _INSTRUCTIONS, messages))
    if len(leading) > 1:
        yield [_merged(leading[0].role, leading), *messages[len(leading) :]]
    instructions = [own for own in messages if own.role in _INSTRUCTIONS]
    rest = [own for own in messages if own.role not in _INSTRUCTIONS]
    yield [_merged("system", instructions), *rest]
    if rest and rest[0].role == "user":
        yield [replace(_merged("user", [*instructions, rest[0]]), name=rest[0].name), *rest[1:]]


def _merged(role: str, messages: Messages) -> Message:
    texts = ("\n".join(message.texts) for message in messages)
    return Message(role, "\n\n".join(filter(None, texts)))
