"""Probe turns that differ in one thing, and the text in which a template writes each."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tokenwire_server.chat.conversation import Call, Conversation, Function, Message
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.formats import schemas
from tokenwire_server.formats.markers import Markers
from tokenwire_server.formats.syntax import ID, NAME
from tokenwire_server.tokenizers.base import Tokenizer

THOUGHT, TEXT, VALUE = "probethought", "probetext", "probevalue"
NAMES = ("probe_first", "probe_second")
KEYS = ("probea", "probeb")
_QUESTION, _RESULT = "probequestion", "proberesult"
_IDS = ("probeidaa", "probeidbb")
NAMESPACE = "functions."
"""Where an id stands for the name, models write this, the name, a colon and a number."""
NUMBER_VALUE = 7391
OF_EACH_TYPE = {
    "number": NUMBER_VALUE,
    "boolean": True,
    "null": None,
    "array": [VALUE, VALUE],
    "object": {"probez": VALUE, "probey": NUMBER_VALUE},
}
LINES = f"{VALUE} one\n  {VALUE}"
MIXED = {
    "probe_text": LINES,
    "probe_Digits": "0042",
    "probe_count": -2.5,
    "probe_flag": False,
    "probe_nest": {"items": ["é b", 1], "on": True},
}
"""Arguments of all types. Their keys are out of order, and sort otherwise if case counts."""


def _schema(value: Any, items: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": schemas.type_of(value), "description": "A value."}
    if isinstance(value, dict):
        schema["properties"] = {key: _schema(member, items) for key, member in value.items()}
        schema["required"] = []
    elif isinstance(value, list):
        schema["items"] = items
    return schema


def _tools(items: dict[str, Any]) -> list[Function]:
    values = {**dict.fromkeys(KEYS, ""), **MIXED}
    return [Function(name, "Probes.", _schema(values, items)) for name in NAMES]


TOOLS = _tools(items={})
"""The samples are read with these."""
_SHOWN_TOOLS = _tools(items={"type": "string"})  # Some templates need a type for the items.


def turn(text: str = "", *arguments: dict[str, Any], thought: str | None = None) -> Message:
    """An assistant's message with a call for each of `arguments`."""
    calls = [
        Call(call_id, name, values, json.dumps(values, ensure_ascii=False))
        for call_id, name, values in zip(_IDS, NAMES, arguments, strict=False)
    ]
    return Message("assistant", text, calls=calls, reasoning=thought)


ONE = {KEYS[0]: VALUE}


class Samples:
    def __init__(
        self,
        write: SampleRenderer[str],
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        effort: str | None,
    ) -> None:
        self._write = write
        self._ends = [tokenizer.pieces[token_id].decode(errors="replace") for token_id in end_ids]
        self._question = Conversation(
            [Message("user", _QUESTION)], _SHOWN_TOOLS, reasoning_effort=effort
        )
        if not write(self._question):
            self._question.tools = []
        self._rendered: dict[str, str] = {}
        self._names_in_ids = self._writes_ids_for_names()
        prompt = self._after_question(self._question)
        self.prompt_without_thinking, self.prompt_with_thinking = (
            self._after_question(replace(self._question, reasoning_effort=level))
            for level in ("none", "high")
        )
        turns = [turn(TEXT), turn(TEXT, thought=THOUGHT), turn("", ONE, thought=THOUGHT)]
        turns += [turn("", ONE), turn(TEXT, ONE), turn("", ONE, ONE)]
        wholes = [self._whole(message) for message in turns]
        self.markers = Markers(tokenizer, [prompt, self.prompt_without_thinking, *wholes])
        # Templates are careless about the whitespace in a header, so it is not compared.
        texts = [prompt, *filter(None, wholes[:4])]
        marks = _shared(
            [[atom for atom in self.markers.atoms(text) if atom.strip()] for text in texts]
        )
        self._header = re.compile("".join(rf"\s*{re.escape(mark)}" for mark in marks))
        self._space = self.shared_start(*(self._header.sub("", text, 1) for text in texts))
        self.opened = self._header.sub("", prompt, 1).removeprefix(self._space)
        """What the prompt has after the header, such as the opener of a thought."""
        self.header = prompt.removesuffix(self.opened)
        """What stands between the question and any turn."""

    def written(self, message: Message) -> str | None:
        """The turn from the header to its end, or None if a part of it is not there."""
        text = self._to_end(self._whole(message))
        return text if text is not None and _shows(text, message) else None

    def written_as_history(self, content: str) -> str:
        """The same for a turn that another question follows."""
        messages = [*self._question.messages, turn(content), Message("user", _RESULT)]
        return self._after_question(replace(self._question, messages=messages))

    def as_pattern(self, text: str) -> str:
        for hole, sentinels in ((NAME, NAMES), (ID, _IDS)):
            for sentinel in sentinels:
                text = text.replace(sentinel, hole)
        return text

    def needs_short_ids(self) -> bool:
        message = turn("", ONE)
        long = replace(message, calls=[replace(message.calls[0], id=f"call_{'0' * 24}")])
        return bool(self._answered(message)) and not self._answered(long)

    def shared_start(self, *texts: str) -> str:
        return "".join(_shared([self.markers.atoms(text) for text in texts]))

    def shared_end(self, *texts: str) -> str:
        return "".join(_shared([self.markers.atoms(text)[::-1] for text in texts])[::-1])

    def without_next_lead(self, closer: str) -> str:
        """Where one marker begins every tag, a closer seems to end with that of the next tag."""
        units = self.markers.units(closer)
        if len(units) > 2 and units[0] == units[-1] and self.markers.is_marker(units[0]):
            return closer.rstrip().removesuffix(units[0])
        return closer

    def _writes_ids_for_names(self) -> bool:
        """Whether the template writes a call's id and never its name, which the id then holds."""

        def written(call_id: str, name: str) -> str:
            calling = Message("assistant", "", calls=[Call(call_id, name, ONE, json.dumps(ONE))])
            result = Message("tool", _RESULT, call_id=call_id)
            messages = [*self._question.messages, calling, result]
            return self._after_question(replace(self._question, messages=messages))

        first = written(_IDS[0], NAMES[0])
        return _IDS[0] in first and VALUE in first and first == written(_IDS[0], NAMES[1])

    def _whole(self, message: Message) -> str:
        if (key := repr(message)) not in self._rendered:
            if self._names_in_ids:
                calls = [
                    replace(call, id=f"{NAMESPACE}{call.name}:{number}")
                    for number, call in enumerate(message.calls)
                ]
                message = replace(message, calls=calls)
            messages = [*self._question.messages, message]
            text = self._after_question(
                replace(self._question, messages=messages, add_generation_prompt=False)
            )
            if message.calls and not _shows(text, message):  # Some need the results to show it.
                text = self._answered(message)
            self._rendered[key] = text
        return self._rendered[key]

    def _answered(self, message: Message) -> str:
        results = [Message("tool", _RESULT, call.name, call_id=call.id) for call in message.calls]
        messages = [*self._question.messages, message, *results]
        return self._after_question(replace(self._question, messages=messages))

    def _after_question(self, conversation: Conversation) -> str:
        return self._write(conversation).partition(_QUESTION)[2]

    def _to_end(self, whole: str) -> str | None:
        if not whole or not (header := self._header.match(whole)):
            return None
        text = whole[header.end() :].removeprefix(self._space)
        ends = [text.index(end) for end in self._ends if end and end in text]
        text = text[: min(ends, default=None)]
        return None if _RESULT in text or _QUESTION in text else text


def _shows(text: str, message: Message) -> bool:
    parts = [*message.texts, message.reasoning or ""]
    parts += [part for call in message.calls for part in (call.name, *call.arguments)]
    return all(part in text for part in parts)


def _shared(sequences: Sequence[list[str]]) -> list[str]:
    shared = []
    for first, *others in zip(*sequences, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared


class UnderivableError(Exception):
    """The samples do not show a syntax. The message says why, in words for the operator."""
