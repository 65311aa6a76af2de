"""Renders a conversation, puts sampled ids back into it, and on request finds its messages."""

import hashlib
import re
import threading
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from cachetools import LRUCache

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.format import Format
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.prompts.turns.delimiters import Frames
from tokenwire_server.prompts.turns.finder import TurnFinder, Turns
from tokenwire_server.prompts.turns.landmarks import find_texts
from tokenwire_server.prompts.turns.sampled_ids import IdMatcher
from tokenwire_server.prompts.turns.spelling import Spelled, Speller
from tokenwire_server.tokenizers.base import Tokenizer


class PromptBuilder:
    def __init__(
        self, renderer: Renderer, tokenizer: Tokenizer, format: Format, eos_ids: frozenset[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.format = format
        self._renderer = renderer
        self._eos_ids = eos_ids
        self._speller = speller = Speller(tokenizer)
        enders = [re.escape(speller[own]) for own in sorted(eos_ids & speller.controls)]
        self._eos = re.compile(b"|".join(enders) or b"(?!)")
        self._thought_markers = [
            speller[token_id] if (token_id := tokenizer.token_id(own)) is not None else own.encode()
            for text in format.syntax.thought or ()
            for own in format.markers.split(text.strip())[:2]
            if own.strip() and not format.syntax.answer
        ]
        self._frames: LRUCache[bytes, Frames] = LRUCache(32)
        self._lock = threading.Lock()

    def build(self, conversation: Conversation, with_spans: bool = False) -> Prompt:
        prompt = self._renderer.render(conversation)
        messages = conversation.messages
        carrying = [index for index, own in enumerate(messages) if own.token_ids]
        if not carrying and not with_spans:
            return prompt
        spelled = Spelled(self._speller, prompt.ids)
        finder = TurnFinder(conversation, spelled.text, self._frames_of(conversation), self._eos)
        texts, turns = None, None if with_spans else finder.by_headers()
        if turns is None:
            texts = find_texts(conversation, spelled.text, self._spell)
            turns = None if texts is None else finder.between(texts)
        if with_spans and (turns is None or _lacks_a_turn(conversation, turns)):
            raise UnsupportedError(
                "the chat template does not show where this conversation's turns begin and end",
                field="return_assistant_mask",
            )
        places = self._places(conversation, spelled, turns or {}, carrying)
        ids, kept = _splice(conversation, spelled, places)
        reencoded = [index for index in carrying if index not in kept]
        prompt = replace(prompt, ids=ids, kept=list(kept), reencoded=reencoded)
        if with_spans:
            replaced = [(places[index], own) for index, own in kept.items()]
            positions = _Positions(Spelled(self._speller, ids), replaced, self._speller)
            pieces = {n: [positions.of(own.start, own.stop)] for n, own in (texts or {}).items()}
            sampled, earlier = list(kept.values()), None
            for index, own in (turns or {}).items():
                if own is not earlier:  # Messages that the template merged share one list.
                    found, earlier = [positions.of(turn.start, turn.end) for turn in own], own
                    sampled += [] if index in kept and not own[0].is_shared else found
                pieces[index] = [kept[index]] if index in kept else found
            prompt.sampled, prompt.message_spans = sampled, _spans(pieces, len(messages))
        return prompt

    def _places(
        self, conversation: Conversation, spelled: Spelled, turns: Turns, carrying: list[int]
    ) -> dict[int, range]:
        matcher = IdMatcher(conversation, spelled, self._speller, self.format, self._eos_ids)
        places = {}
        for index in carrying:
            if own := turns.get(index):
                whole = replace(own[0], closer_start=own[-1].closer_start, end=own[-1].end)
                whole.is_shared |= len(own) > 1
                if (place := matcher.place_of(conversation.messages[index], whole)) is not None:
                    places[index] = place
        return places

    def _spell(self, conversation: Conversation) -> bytes:
        return self._speller.spell(self._renderer.render(conversation).ids)

    def _frames_of(self, conversation: Conversation) -> Frames:
        settings = (conversation.variables, conversation.reasoning_effort, bool(conversation.tools))
        key = hashlib.sha256(ascii(settings).encode()).digest()
        with self._lock:
            frames = self._frames.get(key)
        if not frames:
            frames = Frames(self._spell, conversation, self._thought_markers)
            with self._lock:
                self._frames[key] = frames
        return frames


def _lacks_a_turn(conversation: Conversation, turns: Turns) -> bool:
    return any(not own and any(conversation.messages[n].texts) for n, own in turns.items())


def _splice(
    conversation: Conversation, spelled: Spelled, places: Mapping[int, range]
) -> tuple[list[int], dict[int, range]]:
    """The new ids, and the positions in them of each message's own."""
    ids: list[int] = []
    kept, offset = {}, 0
    for index, place in places.items():
        before = spelled.between(offset, place.start, before_turn=True)
        if (
            offset > place.start
            or before is None
            or spelled.between(place.stop, spelled.token_end(place.stop)) is None
        ):
            continue
        own = conversation.messages[index].token_ids
        ids += [*before, *own]
        kept[index], offset = range(len(ids) - len(own), len(ids)), place.stop
    return ids + (spelled.between(offset, len(spelled.text)) or []), kept


class _Positions:
    """From offsets in the prompt as it was rendered, to positions in the one with kept ids."""

    def __init__(
        self, spliced: Spelled, replaced: list[tuple[range, range]], speller: Speller
    ) -> None:
        self._spliced = spliced
        self._ends = [place.stop for place, _ in replaced]
        growths = (
            len(speller.spell(spliced.ids[own.start : own.stop])) - len(place)
            for place, own in replaced
        )
        self._shifts = [0, *accumulate(growths)]

    def of(self, *offsets: int) -> range:
        return self._spliced.positions(
            *(
                min(own + self._shifts[bisect_right(self._ends, own)], len(self._spliced.text))
                for own in offsets
            )
        )


def _spans(pieces: Mapping[int, list[range]], count: int) -> list[range]:
    spans = [range(0)]
    for index in range(count):
        own = pieces.get(index) or [range(spans[-1].stop, spans[-1].stop)]
        spans.append(range(own[0].start, own[-1].stop))
    return spans[1:]
