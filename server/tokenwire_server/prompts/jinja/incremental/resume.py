"""Builds a prompt from the history that an earlier request left, and leaves the next one.

The ids are those of `TextPrompts.build`. Wherever that rests on a premise, the premise is checked,
and CannotResumeError says that the prompt must be built whole.
"""

import sys
from array import array
from dataclasses import dataclass, field, replace
from functools import partial

from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.prompts.jinja.incremental.bookmarks import Bookmark, CannotResumeError
from tokenwire_server.prompts.jinja.incremental.template import ResumableTemplate
from tokenwire_server.prompts.overflow import probably_exceeds_context
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.prompts.text.guard import Mask
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.tokenizers.spellings import split

_MOST_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class _ResumePoint:
    """Where a render can go on."""

    bookmark: Bookmark | None = None
    carried: str = ""
    """The text between the end of the history's ids and the bookmark. A control token starts it."""


@dataclass(frozen=True)
class History:
    """What an earlier request left of a conversation. The default is an empty history."""

    messages: list[Message] = field(default_factory=list)
    """All but the last, which the next request may replace."""
    ids: "array[int]" = field(default_factory=partial(array, "I"))
    markers: frozenset[str] = frozenset()
    """The control tokens that the text of these ids spells, also those that a caller typed."""
    plain: _ResumePoint = _ResumePoint()
    masked: _ResumePoint = _ResumePoint()
    """For the marker guard's second render."""
    mask_rule: object = None
    stand_ins: dict[str, str] = field(default_factory=dict)
    lasting_size: int = 0
    """The part of `size`, in bytes, that the next history inherits."""
    size: int = 0


@dataclass(frozen=True)
class _Render:
    """A prompt's text from the end of the old history's ids."""

    text: str
    bookmark: Bookmark
    bookmark_at: int

    @classmethod
    def of(
        cls,
        template: ResumableTemplate,
        start: _ResumePoint,
        rest: Conversation,
        context: RenderContext,
    ) -> "_Render":
        text, bookmark = template.render_from(start.bookmark, rest)
        skipped = start.bookmark.offset if start.bookmark else 0
        _require(_is_short_enough(skipped + len(text), context))
        return cls(start.carried + text, bookmark, len(start.carried) + bookmark.offset - skipped)


class Resumer:
    def __init__(self, prompts: TextPrompts) -> None:
        self._prompts = prompts
        self._controls = prompts.controls.pattern
        self._longest_marker = max(map(len, prompts.controls.ids), default=0)

    def build(
        self,
        conversation: Conversation,
        context: RenderContext,
        template: ResumableTemplate,
        old: History,
    ) -> tuple["array[int]", History]:
        """The conversation must begin with the history's messages."""
        rest = replace(conversation, messages=conversation.messages[len(old.messages) :])
        characters = sum(len(text) for message in rest.messages for text in message.texts)
        _require(_is_short_enough(characters, context))
        sizes = list(map(_size_of, rest.messages))
        plain = masked = _Render.of(template, old.plain, rest, context)
        mask = None
        if guard := self._prompts.guard:
            mask = Mask(guard, plain.text, {*old.markers, *self._controls.findall(plain.text)})
            mask.stand_ins.update(old.stand_ins)
            hidden = mask.conversation(rest)
            _require(
                not old.messages or (mask.rule, mask.stand_ins) == (old.mask_rule, old.stand_ins)
            )
            if mask.stand_ins:
                masked = _Render.of(template, old.masked, hidden, context)
                sizes = list(map(_size_of_both, rest.messages, hidden.messages))
        restore = mask.restore if mask else str
        parts = split(self._controls, masked.text)
        cut, offset = self._last_marker(parts, masked.bookmark_at)
        carried = masked.text[offset : masked.bookmark_at]
        parts[::2] = map(restore, parts[::2])
        before = "".join(parts[:cut])
        # If the two renders differ only by the mask, the masked one shows the true control tokens.
        _require(before + "".join(parts[cut:]) == plain.text)
        _require(len(before) + len(restore(carried)) == plain.bookmark_at)
        earlier = self._encode([*parts[: cut + 1], ""], context)[:-1]
        ids = old.ids + earlier if earlier else old.ids
        lasting_size = old.lasting_size + sum(sizes[:-1]) + len(earlier) * earlier.itemsize
        history = History(
            messages=[*old.messages, *rest.messages[:-1]],
            ids=ids,
            markers=old.markers.union(self._controls.findall(before)),
            plain=_ResumePoint(plain.bookmark, restore(carried)),
            masked=_ResumePoint(masked.bookmark, carried),
            mask_rule=mask.rule if mask else None,
            stand_ins=mask.stand_ins if mask else {},
            lasting_size=lasting_size,
            size=lasting_size + sizes[-1] + 2 * (masked.bookmark.size + sys.getsizeof(carried)),
        )
        return ids + self._encode(["", *parts[cut:]], context), history

    def _last_marker(self, parts: list[str], end: int) -> tuple[int, int]:
        """The index and offset of the last control token that no text after `end` can alter."""
        offset = sum(map(len, parts))
        for index in range(len(parts) - 2, 0, -2):
            offset -= len(parts[index]) + len(parts[index + 1])
            if offset + self._longest_marker <= end:
                return index, offset
        raise CannotResumeError

    def _encode(self, parts: list[str], context: RenderContext) -> "array[int]":
        ids = self._prompts.encoder.encode_in_pieces(parts, context.cache_salt)
        if ids is None:
            raise CannotResumeError
        return ids


def _require(premise: bool) -> None:
    if not premise:
        raise CannotResumeError


def _is_short_enough(characters: int, context: RenderContext) -> bool:
    """A longer text is left to the whole build, which bounds its time and its memory."""
    return characters <= _MOST_CHARACTERS and not probably_exceeds_context(
        characters, context.context_length
    )


def _size_of(message: Message) -> int:
    """An estimate, in bytes, which includes the form in which the template reads the message."""
    texts = [*message.texts, message.reasoning, message.name, message.call_id, message.stop]
    if isinstance(message.content, list):  # The template may get the parts joined.
        texts += message.texts
    values = len(message.token_ids) // 4 + len(message.texts)
    for call in message.calls:
        texts += (call.id, call.name, call.arguments_text, call.arguments_text)
        values += 6 + sum(map(call.arguments_text.count, ",{["))
    return 300 + 160 * values + sum(map(sys.getsizeof, texts))


def _size_of_both(message: Message, masked: Message) -> int:
    shared = sys.getsizeof(message.content) if masked.content is message.content else 0
    return _size_of(message) + _size_of(masked) - shared
