"""Keeps the ids that a model sampled for earlier turns, in place of a new encoding of their text.

One text has many tokenizations, and a model does not always sample the encoder's.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tokenwire_server.chat.conversation import Call, Conversation, Message
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.stages import Recorder, Stage
from tokenwire_server.prompts.turns.finder import Turn, Turns
from tokenwire_server.prompts.turns.spelling import CONTROL, Spelled, Speller

_TURN_END = re.compile(rb"\s*(\xfe|\Z)")
_HEADER_TOKENS = 64
_MOST_UNSHOWN = 1 << 20  # Ids that a turn does not show, such as those of a call that was cut off.


class Kept(NamedTuple):
    """Where a message's sampled ids were put."""

    offsets: range
    """The part of the spelled prompt that they replace."""
    positions: range
    """Their positions in the new ids."""


class IdSplicer:
    def __init__(
        self,
        conversation: Conversation,
        prompt: Spelled,
        speller: Speller,
        format: Format,
        eos_ids: frozenset[int],
    ) -> None:
        self._messages = conversation.messages
        self._tools = conversation.tools
        self._prompt = prompt
        self._speller = speller
        self._tokenizer = speller.tokenizer
        self._format = format
        self._eos_ids = eos_ids

    def splice(self, turns: Turns, indexes: Sequence[int]) -> tuple[list[int], dict[int, Kept]]:
        """The prompt's ids, with the sampled ids of these messages wherever they can be kept."""
        prompt, kept, offset = self._prompt, {}, 0
        ids: list[int] = []
        for index in filter(turns.get, indexes):
            message = self._messages[index]
            if (place := self._place_of(message, _joined(turns[index]))) is None:
                continue
            before = prompt.between(offset, place.start, before_turn=True)
            if (
                offset > place.start
                or before is None
                or prompt.between(place.stop, prompt.token_end(place.stop)) is None
            ):
                continue
            ids += [*before, *message.token_ids]
            kept[index] = Kept(place, range(len(ids) - len(message.token_ids), len(ids)))
            offset = place.stop
        return ids + (prompt.between(offset, len(prompt.text)) or []), kept

    def _place_of(self, message: Message, turn: Turn) -> range | None:
        """The offsets that its ids may replace. None if it was edited, or the template edits it."""
        if len(message.token_ids) > turn.end - turn.header_end + _MOST_UNSHOWN:
            return None
        text, spelled = self._prompt.text, self._speller.spell(message.token_ids)
        plain = b"".join(map(self._tokenizer.pieces.__getitem__, message.token_ids))
        is_whole = bool(spelled) and all(part in plain for part in _texts_of(message))
        if is_whole and text.startswith(spelled, turn.start, turn.end):
            return range(turn.start, turn.start + len(spelled))
        if (place := self._replaceable(message, turn)) is not None:
            return place
        # The ids may have been sampled after another header, or end with the next message's.
        low = turn.header_end
        while (
            is_whole and (start := text.find(spelled, low, turn.closer_start + len(spelled))) >= 0
        ):
            end = start + len(spelled)
            if message.token_ids[-1] in self._speller.controls or _TURN_END.match(text, end):
                return range(start, end)
            low = start + 1
        return None

    def _replaceable(self, message: Message, turn: Turn) -> range | None:
        """For ids that say the same as the template, in other characters.

        The template may trim a text or space a call otherwise, and it never sees a stop string,
        half a character or the arguments of a call that was cut off.
        """
        text, ids = self._prompt.text, list(message.token_ids)
        written = text[turn.start : turn.closer_start]
        shown = CONTROL.sub(b"", written)
        texts = _texts_of(message)
        if turn.is_shared or not turn.is_as_prompted or not all(part in shown for part in texts):
            return None
        end, closer = turn.closer_start, text[turn.closer_start : turn.end]
        is_finished = ids[-1] in self._eos_ids
        # Some formats end a turn with the next one's header, which the last turn lacks.
        lacks_closer = not closer and turn.end >= len(text.rstrip())
        if is_finished and self._speller[ids.pop()] != closer and not lacks_closer:
            return None
        controls, allowed = CONTROL.findall(self._speller.spell(ids)), CONTROL.findall(written)
        if is_finished and controls != allowed:
            return None
        markers = map(self._speller.__getitem__, self._format.markers.by_id)
        if not {*controls} <= {*allowed, *markers}:
            return None
        header = self._prompt.ids_before(turn.start, _HEADER_TOKENS)
        readings = [ids, ids[:-1]] if ids and message.stop == ids[-1] else [ids]
        if not any(_says(self._read(read, header, is_finished), message) for read in readings):
            return None
        if isinstance(message.stop, str):  # The last token must be the one that completed the stop.
            shorter = "".join(self._read(ids[:-1], header, False).texts)
            if message.stop in shorter[max(len("".join(message.texts)) - len(message.stop), 0) :]:
                return None
        # The template's own turn must say no more: some move an earlier message's text into it.
        rendered = self._prompt.between(turn.start, end) or []
        if not _says(self._read(rendered, header, True), replace(message, stop=None)):
            return None
        return range(turn.start, turn.end if is_finished else end)

    def _read(self, ids: Sequence[int], header: Sequence[int], is_finished: bool) -> Recorder:
        recorder, start = Recorder(), self._format.start(header, "", self._tools)
        reader: Stage = self._format.reader(recorder, self._tools, start, header) or recorder
        decode = self._tokenizer.decoder(skip_special=True).push
        for token_id in ids:
            reader.feed(decode(token_id), token_id)
        reader.finish(stopped=is_finished)
        return recorder


def _joined(turns: list[Turn]) -> Turn:
    first, last = turns[0], turns[-1]
    is_shared = first.is_shared or len(turns) > 1
    return replace(first, closer_start=last.closer_start, end=last.end, is_shared=is_shared)


def _texts_of(message: Message) -> list[bytes]:
    texts = (*message.texts, message.reasoning or "", *(call.name for call in message.calls))
    return [text.strip().encode() for text in texts]


def _says(read: Recorder, message: Message) -> bool:
    """Whether what was read has the message's text, reasoning and calls, and nothing else."""
    said, content = "".join(read.texts), "".join(message.texts)
    texts = [said]
    if isinstance(stop := message.stop, str) and (end := said.rfind(stop)) >= 0:
        # Only the rest of the last token can follow the stop, but it may spell the stop again.
        first = said.find(stop, max(len(content) - len(stop), 0))
        texts += [said[: at + kept] for at in (first, end) for kept in (0, len(stop))]
    calls = [(call.name, _arguments("".join(call.arguments))) for call in read.calls]
    return (
        # White space around calls is layout, and is not part of the content.
        any(text.split() == content.split() for text in texts)
        and (bool(calls) or any(text.strip() == content.strip() for text in texts))
        and "".join(read.thoughts).strip() == (message.reasoning or "").strip()
        and calls == [(call.name, call.arguments) for call in message.calls]
    )


def _arguments(text: str) -> Any:
    """As a conversation has them, also if they are broken or cut off."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return Call.unparsed("", "", text).arguments
