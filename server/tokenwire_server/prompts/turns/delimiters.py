"""Finds out what a renderer writes around an assistant's turn, by rendering samples."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from os.path import commonprefix
from typing import NamedTuple

from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import PROBE_CALL, PROBE_TOOL, PROBE_USER, SampleRenderer
from tokenwire_server.prompts.turns.spelling import CONTROL, OPEN

_TEXT = "probe-text"
_ANSWER = Message("assistant", "Yes")
_CALLING = Message("assistant", "", calls=[PROBE_CALL])
_RESULT = Message("tool", _TEXT, call_id=PROBE_CALL.id)
_QUESTION = [Message("user", _TEXT)]
_ANSWERED = [PROBE_USER, _CALLING, _RESULT]
_NOTE = Message("system", _TEXT)
_HALF_A_MARKER = re.compile(rb"(\xfe[^\xff]*|<[^<>\s]*)\Z")
_LAST_MARKER = re.compile(rb"(\xfe[^\xff]+\xff|</?[^<>\s\xfe]+>)\s*\Z")


class Opening(NamedTuple):
    """What stands between a message's text and the assistant's turn after it."""

    header: bytes
    """The part that every turn has."""
    prompted: bytes
    """All that the model is given before it samples, such as the opener of a thought."""


class TurnDelimiters:
    """
    Attributes:
        openings: By the role of the message before the turn.
        header: A turn's own header, for where no message comes before it.
        bare: That header as an opening.
        closers: What ends a turn of text. Not all need be end-of-sequence tokens.
        is_closed: False if a turn is ended only by the next message's header.
        call_opener: What stands between a turn's header and the name in its call, or nothing.
        call_closer: What ends a turn with calls, or nothing.
        user_header: What follows a turn, up to the next user's text.
    """

    def __init__(
        self,
        spell: SampleRenderer[bytes],
        options: Conversation,
        thought_markers: Collection[bytes],
    ) -> None:
        """`options` has the template's settings, which may change the header."""
        self._spell = spell
        self._options = replace(
            options, messages=(), tools=[PROBE_TOOL] if options.tools else [], continue_final=False
        )
        self._thought_markers = thought_markers
        first = self._opening(_QUESTION)
        answered = [PROBE_USER, Message("assistant", _TEXT)]
        after_user = self._tail(_QUESTION, prompted=False) or b""
        last = self._tail(answered, prompted=False) or b""
        earlier = self._tail([*answered, Message("user", "probe-end")]) or b""
        earlier = earlier.partition(b"probe-end")[0]
        header, prompted = first or (b"", b"")
        self.header = header.removeprefix(_shared(header, _from_first_control(after_user))).lstrip()
        if header and after_user.endswith(header):  # Some templates always open the next turn.
            self.header = CONTROL.sub(b"", header, 1).lstrip() if last.endswith(header) else b""
        self.bare = Opening(self.header, self.header + prompted[len(header) :])
        closer = _shared(last.removesuffix(self.header), earlier).strip()
        firsts = [found[0] for text in (last, earlier) if (found := CONTROL.search(text))]
        self.closers = [closer] if closer else firsts
        self.is_closed = bool(last.strip())
        self.user_header = earlier
        self.call_opener, self.call_closer = self._call_opener(header), self._call_closer()
        openings = {"user": first, "tool": self._opening(_ANSWERED, self.header)}
        # An instruction that had to be repaired is no longer one when turns are looked for.
        self._options = replace(self._options, is_fitted=True)
        notes = ([PROBE_USER, _ANSWER, _NOTE], [PROBE_USER, _NOTE], [_NOTE])
        after_notes = (self._opening(messages, self.header) for messages in notes)
        openings["system"] = next(filter(None, after_notes), None)
        self.openings = {role: opening for role, opening in openings.items() if opening}
        del self._spell, self._options  # This object is cached, and they hold a caller's text.

    @property
    def size(self) -> int:
        """The bytes that it keeps. A template may write a caller's variables into any of them."""
        texts = (self.header, self.user_header, self.call_opener, self.call_closer, *self.closers)
        return sum(map(len, chain(texts, *self.openings.values())))

    def _opening(self, messages: Sequence[Message], bare: bytes = b"") -> Opening | None:
        prompted, earlier = self._tail(messages), self._tail([*messages, _ANSWER, PROBE_USER])
        if earlier is None or b"Yes" not in earlier:
            return None
        if prompted is None:  # The format does not ask the model there, but shows a past turn.
            prompted = earlier.partition(b"Yes")[0].rstrip(b" ")
        thinking = self._tail([*messages, replace(_ANSWER, reasoning="Hm")], prompted=False)
        tails = [prompted, earlier, thinking or prompted]
        header = reduce(_shared, tails)
        if bare not in header and bare in prompted and bare in earlier.partition(b"Yes")[0]:
            # The message is closed in another way once it is no longer the last.
            tails = [tail[max(tail.find(bare), 0) :] for tail in tails]
            prompted, header = tails[0], reduce(_shared, tails)
        for marker in self._thought_markers:
            header = header.partition(marker)[0]
        # Before the first control token there may be data, such as the id of a call.
        start = max(header.find(OPEN), 0)
        return Opening(header[start:], prompted[start:])

    def _call_opener(self, header: bytes) -> bytes:
        text = self._tail([*_QUESTION, _CALLING, replace(_RESULT, content="Done")]) or b""
        opener, found, _ = text.partition(PROBE_CALL.name.encode())
        return (opener.partition(header)[2] if header else opener) if found else b""

    def _call_closer(self) -> bytes:
        value = PROBE_CALL.arguments["key"]
        last = self._tail([PROBE_USER, _CALLING], prompted=False, after=value) or b""
        answered = self._tail(_ANSWERED, after=value) or b""
        found = _LAST_MARKER.search(_shared(last.removesuffix(self.header), answered))
        return found[1] if found else b""

    def _tail(
        self, messages: Sequence[Message], prompted: bool = True, after: str = _TEXT
    ) -> bytes | None:
        """What follows a text in the sample. None if the renderer refuses it or hides the text."""
        sample = replace(self._options, messages=messages, add_generation_prompt=prompted)
        before, found, tail = self._spell(sample).rpartition(after.encode())
        # A system message may have been moved to the start, and then nothing is learnt from it.
        is_moved = messages[0] is PROBE_USER and b"Hi" not in before
        return tail if found and not is_moved else None


def _from_first_control(text: bytes) -> bytes:
    return text[max(text.find(OPEN), 0) :]


def _shared(first: bytes, second: bytes) -> bytes:
    """The prefix that both have, without half of a marker at its end."""
    shared = commonprefix([first, second]) or b""  # noqa: RUF071 (these are not paths)
    return shared if shared == first else _HALF_A_MARKER.sub(b"", shared)
