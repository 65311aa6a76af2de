"""Finds the assistant's turns in a prompt: from where the model would start to where it stops."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.prompts.turns.delimiters import Opening, TurnDelimiters
from tokenwire_server.prompts.turns.spelling import OPEN

_SPACE = re.compile(rb"\s*")
_WORD = re.compile(r"[a-zA-Z0-9]{1,32}")
_PLAIN_END = re.compile(r"[>\]\n]")
_MARKER_START = re.compile(re.escape(OPEN) + rb"|<")
_NO_HEADER = Opening(b"", b"")


@dataclass(slots=True)
class Turn:
    """Its offsets in the spelled prompt."""

    header_end: int
    start: int
    """Later than `header_end` if the model is also prompted with, say, the opener of a thought."""
    closer_start: int
    end: int
    is_as_prompted: bool
    """Whether the turn follows just what the model would be prompted with, and is not left open."""
    is_shared: bool = False
    """Whether the template may have put other messages into it."""


Turns = dict[int, list[Turn]]
"""By message index. A message has several if it was split to fit the template."""


class _Anchor(NamedTuple):
    """The text of a message that is not the assistant's. Turns lie between two of these."""

    text: range
    role: str
    turns_before: int


class TurnFinder:
    def __init__(
        self,
        conversation: Conversation,
        prompt: bytes,
        delimiters: TurnDelimiters,
        eos: re.Pattern[bytes],
    ) -> None:
        self._conversation = conversation
        self._messages = messages = conversation.messages
        self._assistants = [n for n, message in enumerate(messages) if message.role == "assistant"]
        self._prompt = prompt
        self._delimiters = delimiters
        self._eos = eos

    def by_headers(self) -> Turns | None:
        """The quick way, which counts headers. None unless each turn has exactly one."""
        messages, openings = self._messages, self._delimiters.openings
        indexes = [*self._assistants, *[len(messages)] * (messages[-1].role != "assistant")]
        roles = [messages[index - 1].role if index else "" for index in indexes]
        if not (
            all(role in openings and OPEN in openings[role].header for role in set(roles))
            and all(any(messages[n].texts) or messages[n].calls for n in self._assistants)
            and any(map(self._eos.search, self._delimiters.closers))
            and self._conversation.add_generation_prompt == (messages[-1].role != "assistant")
        ):
            return None
        headers = b"|".join(re.escape(openings[role].header) for role in sorted(set(roles)))
        found = [match.start() for match in re.finditer(headers, self._prompt)]
        if len(found) != len(indexes):
            return None
        turns = {}
        limits = pairwise([*found, len(self._prompt)])
        for index, role, (start, limit) in zip(self._assistants, roles, limits, strict=False):
            turn = self._turn(openings[role], start, limit, index)
            if not turn or not (
                self._eos.match(self._prompt, turn.closer_start) or limit == turn.end
            ):
                return None
            turns[index] = [turn]
        return turns

    def between(self, texts: Mapping[int, range]) -> Turns:
        """Looks between the other messages' texts. A turn that cannot be found is left out."""
        turns: Turns = {}
        anchors = [_Anchor(range(0), "", 0), *self._anchors(texts)]
        anchors.append(_Anchor(range(len(self._prompt), 0), "", len(self._assistants)))
        for before, after in pairwise(anchors):
            start, limit = before.text.stop, after.text.start
            indexes = self._assistants[before.turns_before : after.turns_before]
            opening = self._delimiters.openings.get(before.role)
            last = None
            if before.role == "tool" and before.turns_before:
                calling = self._assistants[before.turns_before - 1]
                if last := self._moved_text(calling, turns, start, limit, bool(indexes)):
                    turns[calling].append(last)
            for index in indexes:
                more_follow = index != indexes[-1]
                if last:
                    turn = self._next_turn(last, limit, index, more_follow)
                else:
                    turn = self._first_turn(opening, start, limit, index, more_follow)
                if turn:
                    turn.is_shared = turn is last
                    turns[index], last = [turn], turn
        return turns

    def misses_a_turn(self, turns: Turns) -> bool:
        """Whether something that the assistant wrote may lie outside the turns that were found."""
        for index in self._assistants:
            message, found = self._messages[index], turns.get(index, [])
            if not found and (message.calls or message.has_text):
                return True
            if not all(self._has(found, word) for word in _call_words(message)):
                return True
            # A template may escape a text, so only one that stands elsewhere counts as missed.
            if (end := _text_end(message)) and not self._has(found, end) and end in self._prompt:
                return True
        return False

    def _anchors(self, texts: Mapping[int, range]) -> list[_Anchor]:
        """In the prompt's order. A system message that was moved counts as part of the next one."""
        messages = self._messages
        counts = list(accumulate(int(message.role == "assistant") for message in messages))
        counts.append(len(self._assistants))
        order = sorted(texts, key=lambda index: (texts[index].start, index))
        fixed = {index for index in order if messages[index].role in ("user", "tool")}
        previous = list(accumulate((index if index in fixed else -1 for index in order), max))
        anchors, following = [], len(messages)
        for index, earlier in zip(reversed(order), reversed(previous), strict=True):
            if index in fixed or earlier < index < following:
                following = index
            role = messages[index].role.replace("developer", "system")
            anchors.append(_Anchor(texts[index], role, counts[following]))
        return anchors[::-1]

    def _moved_text(
        self, calling: int, turns: Turns, start: int, limit: int, more_follow: bool
    ) -> Turn | None:
        """Some formats write the text beside a call after the call's results, with no header."""
        message = self._messages[calling]
        text = "\n".join(message.texts).strip().encode()
        if not text or not turns.get(calling) or self._has(turns[calling], _text_end(message)):
            return None
        if (found := self._prompt.find(text, start, limit)) < 0:
            return None
        end = found + len(text)
        closer = self._closer(Message("assistant", ""), end, limit, more_follow)
        if self._prompt[end : closer.start].strip():  # The next message goes on from there.
            closer = range(end, end)
        return Turn(found, found, closer.start, closer.stop, is_as_prompted=False)

    def _first_turn(
        self, opening: Opening | None, start: int, limit: int, index: int, more_follow: bool
    ) -> Turn | None:
        """The turn that follows another speaker's text, whose role has this `opening`."""
        turn = self._turn(opening, start, limit, index, more_follow) if opening else None
        bare = self._delimiters.bare
        if bare.header and (not turn or self._prompt.startswith(bare.header, turn.start)):
            turn = self._turn(bare, turn.start if turn else start, limit, index, more_follow)
        message = self._messages[index]
        if self._shows(turn, message):
            return turn
        headed = self._turn(bare, start, limit, index, more_follow) if bare.header else None
        if self._shows(headed, message):
            return headed
        found = self._start_without_header(message, start, limit)
        if found < 0 or self._find_thought(message, start, limit) >= 0:
            return turn
        return self._turn(_NO_HEADER, found, limit, index, more_follow)

    def _start_without_header(self, message: Message, start: int, limit: int) -> int:
        """Where its text or its calls begin, or -1. Some formats omit a header by mistake."""
        beginnings = ["".join(message.texts[:1]).strip().encode()]
        if message.calls:
            opener, name = self._delimiters.call_opener, message.calls[0].name.encode()
            beginnings += [opener[mark.start() :] + name for mark in _MARKER_START.finditer(opener)]
        places = (self._prompt.find(text, start, limit) for text in beginnings if text)
        return min((place for place in places if place >= 0), default=-1)

    def _find_thought(self, message: Message, start: int, limit: int) -> int:
        thought = (message.reasoning or "").strip().encode()
        return self._prompt.find(thought, start, limit) if thought else -1

    def _next_turn(self, last: Turn, limit: int, index: int, more_follow: bool) -> Turn | None:
        """The turn that follows another of the assistant's, or that one if they were joined."""
        bare, message = self._delimiters.bare, self._messages[index]
        start = _SPACE.match(self._prompt, last.end, limit).end()  # type: ignore[union-attr]
        headed = self._turn(bare, start, limit, index, more_follow) if bare.header else None
        if headed and self._prompt.startswith(bare.header, start):
            return headed
        if not (message.calls or _text_end(message)):
            return None
        options = [headed, last]
        finders = (self._start_without_header, self._find_thought)
        begins_later = any(find(message, start, limit) >= 0 for find in finders)
        if begins_later or not self._shows(last, message):
            options.insert(0, self._turn(_NO_HEADER, start, limit, index, more_follow))
        return next((turn for turn in options if self._shows(turn, message)), headed)

    def _shows(self, turn: Turn | None, message: Message) -> bool:
        """Whether the turn has the message's calls, or else the end of its text."""
        words = _call_words(message) or [_text_end(message)]
        return turn is not None and all(self._has([turn], word) for word in words)

    def _has(self, turns: Sequence[Turn], text: bytes) -> bool:
        return any(self._prompt.find(text, turn.start, turn.end) >= 0 for turn in turns)

    def _turn(
        self, opening: Opening, low: int, limit: int, index: int, more_follow: bool = False
    ) -> Turn | None:
        prompt = self._prompt
        if low >= limit or (found := prompt.find(opening.header, low, limit)) < 0:
            return None
        as_prompted = prompt.startswith(opening.prompted, found, limit)
        start = found + len(opening.prompted if as_prompted else opening.header)
        if self._conversation.continue_final and index == len(self._messages) - 1:
            closer, as_prompted = range(limit, limit), False
        else:
            closer = self._closer(self._messages[index], start, limit, more_follow)
        return Turn(found + len(opening.header), start, closer.start, closer.stop, as_prompted)

    def _closer(self, message: Message, start: int, limit: int, more_follow: bool) -> range:
        """A model stops at its first end-of-sequence token, but a history may have none there."""
        prompt, delimiters = self._prompt, self._delimiters
        if more_follow and (thought := self._find_thought(message, start, limit)) >= 0:
            # A thought may be closed just as a turn is.
            start = max(start, prompt.find(_text_end(message), thought, limit))
        ends_at_header = more_follow and delimiters.header and not delimiters.is_closed
        if ends_at_header and (end := prompt.find(delimiters.header, start, limit)) >= 0:
            return range(end, end)
        eos = self._eos.search(prompt, start, limit)
        if eos and not more_follow:
            return range(*eos.span())
        find, limit = prompt.find if more_follow else prompt.rfind, eos.end() if eos else limit
        closers = [*delimiters.closers, *([delimiters.call_closer] if message.calls else [])]
        places = [(find(closer, start, limit), len(closer)) for closer in closers if closer]
        if places := [place for place in places if place[0] >= 0]:
            place, length = max(places)
            return range(place, place + length)
        if eos:
            return range(*eos.span())
        follower = delimiters.user_header
        if limit == len(prompt):
            follower = delimiters.header if self._conversation.add_generation_prompt else b""
        end = prompt.rfind(follower, start, limit)
        end = start + len(prompt[start : limit if end < 0 else end].rstrip())
        return range(end, end)


def by_origin(turns: Turns, fitted: Sequence[Message]) -> Turns:
    """From the turns of the fitted messages, those of the caller's."""
    regrouped: Turns = {}
    for index, found in turns.items():
        for origin in (origins := fitted[index].origins):
            regrouped.setdefault(origin, []).extend(found)
        for turn in found:
            turn.is_shared |= len(origins) > 1
    return regrouped


def _text_end(message: Message) -> bytes:
    """A template may cut a thought off a text's start, and a marker in it may become a token."""
    return _PLAIN_END.split("".join(message.texts[-1:]).strip()[-64:])[-1].strip().encode()


def _call_words(message: Message) -> list[bytes]:
    """A word of each call's name. A format may change the characters between the words."""
    words = {max(_WORD.findall(call.name), key=len, default="") for call in message.calls}
    return [word.encode() for word in words]
