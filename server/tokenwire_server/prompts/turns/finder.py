"""Finds the assistant's turns in a prompt: from where the model would start to where it stops."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.prompts.turns.delimiters import Opening, TurnDelimiters
from tokenwire_server.prompts.turns.spelling import OPEN

_SPACE = re.compile(rb"\s*")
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
            indexes = self._assistants[before.turns_before : after.turns_before]
            if indexes:
                found = list(self._turns_in(before, after.text.start, indexes))
                turns |= _assign(found, indexes)
            elif before.role == after.role == "tool" and before.turns_before:
                # Where a turn holds one call, each later call stands between two results.
                index = self._assistants[before.turns_before - 1]
                names = {call.name.encode() for call in self._messages[index].calls}
                turns.setdefault(index, []).extend(
                    turn
                    for turn in self._turns_in(before, after.text.start, [index])
                    if turn.closer_start < turn.end
                    and any(name in self._prompt[turn.start : turn.end] for name in names)
                )
        return turns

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

    def _turns_in(self, before: _Anchor, limit: int, indexes: Sequence[int]) -> Iterator[Turn]:
        delimiters = self._delimiters
        bare = Opening(delimiters.header, delimiters.header)
        if user := delimiters.openings.get("user"):
            bare = Opening(delimiters.header, delimiters.header + user.prompted[len(user.header) :])
        opening = delimiters.openings.get(before.role, bare)
        start, several = before.text.stop, len(indexes) > 1
        turn = None
        if opening is not bare:
            turn = self._turn(opening, start, limit, indexes[0], several)
        if bare.header and (not turn or self._prompt.startswith(bare.header, turn.start)):
            turn = self._turn(bare, turn.start if turn else start, limit, indexes[0], several)
        if not turn and (text := self._opening_text(indexes[0])):  # A greeting may have no header.
            start = self._prompt.find(text, start, limit)
            turn = self._turn(_NO_HEADER, start, limit, indexes[0], several) if start >= 0 else None
        count = 1
        while turn:
            yield turn
            is_expected = count < len(indexes)
            index = indexes[min(count, len(indexes) - 1)]
            count += 1
            more_follow = count < len(indexes)
            start = _SPACE.match(self._prompt, turn.end, limit).end()  # type: ignore[union-attr]
            turn = self._turn(_NO_HEADER, start, limit, index, more_follow)
            if bare.header and (
                self._prompt.startswith(bare.header, start) or not self._shows_text(turn, index)
            ):
                turn = self._turn(bare, start, limit, index, more_follow)
            # What is left may be just the header of a user, or of the turn that is to be sampled.
            if turn and turn.closer_start == turn.end and not (is_expected and bare.header):
                return

    def _opening_text(self, index: int) -> bytes:
        message = self._messages[index]
        return b"" if message.reasoning else "".join(message.texts[:1]).strip().encode()

    def _shows_text(self, turn: Turn | None, index: int) -> bool:
        text = "".join(self._messages[index].texts).strip().encode()
        return bool(turn and text and text in self._prompt[turn.start : turn.end])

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


def _assign(found: list[Turn], indexes: Sequence[int]) -> Turns:
    if len(found) == len(indexes):
        return {index: [turn] for index, turn in zip(indexes, found, strict=True)}
    for turn in found:
        turn.is_shared = len(indexes) > 1
    return dict.fromkeys(indexes, found)
