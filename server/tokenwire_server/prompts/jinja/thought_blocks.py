"""For a template that writes a thought only from a block of a message's content."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_USER,
    SampleRenderer,
    probe_round,
)
from tokenwire_server.prompts.shaping.openai_dicts import REASONING_FIELDS

_THOUGHT, _TEXT = "probe-thought", "probe-text"
_THINKING = Message("assistant", _TEXT, reasoning=_THOUGHT)
_ANSWER = Message("assistant", _TEXT)
_QUOTED = re.compile(r"""(?<=['"])[A-Za-z_]\w{0,31}(?=['"])""")
_ATTRIBUTE = re.compile(r"(?<=\w\.)[A-Za-z_]\w{0,31}\b(?!\()")
# Only its name tells a block of thoughts from one of code or of a quotation.
_MEANS_THOUGHT = re.compile("think|thought|reason|reflect|analy|deliberat|scratch|inner", re.I)


@dataclass(frozen=True)
class ThoughtBlocks:
    """The content is a list of blocks, each with a `type`."""

    thought_type: str
    thought_key: str
    """The key under which a thought's block has its text."""
    answer_type: str = "text"
    answer_key: str = "text"
    list_key: str | None = None
    """Set if the content is not the list itself, but has it under this key."""
    for_all: bool = False
    """The template refuses a mix of shapes, so messages without a thought are blocks too."""

    def applied_to(self, shaped: dict[str, Any], thought: str | None) -> dict[str, Any]:
        """`shaped` is an assistant's message in OpenAI's shape."""
        if not thought and not self.for_all:
            return shaped
        parts = shaped["content"]
        if not isinstance(parts, list):  # Even an empty answer is kept, as it ends the thought.
            parts = [{"type": "text", "text": parts or ""}]
        blocks = [{"type": self.thought_type, self.thought_key: thought}] if thought else []
        blocks += [
            {"type": self.answer_type, self.answer_key: part["text"]} if "text" in part else part
            for part in parts
        ]
        rest = {key: value for key, value in shaped.items() if key not in REASONING_FIELDS}
        return rest | {"content": {self.list_key: blocks} if self.list_key else blocks}


Writers = Callable[[ThoughtBlocks | None], SampleRenderer[str]]


def find_thought_blocks(writers: Writers, source: str) -> ThoughtBlocks | None:
    """None if the template reads a message's own field, or writes no thought at all."""
    words = list(dict.fromkeys(_QUOTED.findall(source)))
    kinds = list(filter(_MEANS_THOUGHT.search, words))
    calling = probe_round(replace(_THINKING, content="", calls=[PROBE_CALL]))
    if not kinds or any(
        writers(None).shows(s, _THOUGHT) for s in (_after_user(_THINKING), calling)
    ):
        return None
    list_keys = dict.fromkeys([None, *words, *_ATTRIBUTE.findall(source)])
    for thought in _thought_forms(kinds, list_keys):
        if _shows(writers(thought), replace(_THINKING, content=""), _THOUGHT):
            for form in _with_answers(thought, [word for word in words if word not in kinds]):
                if _tells_them_apart(writers, form):
                    mixed = Conversation([PROBE_USER, _THINKING, PROBE_USER, _ANSWER, PROBE_USER])
                    return replace(form, for_all=writers(form)(mixed).count(_TEXT) < 2)
    return None


def _thought_forms(kinds: list[str], list_keys: Iterable[str | None]) -> Iterator[ThoughtBlocks]:
    """Until the answer's block is known, a second thought stands in for it."""
    for list_key, kind in product(list_keys, kinds):
        for key in dict.fromkeys((kind, "text", "content")):
            yield ThoughtBlocks(kind, key, kind, key, list_key)


def _with_answers(thought: ThoughtBlocks, kinds: list[str]) -> Iterator[ThoughtBlocks]:
    for kind in dict.fromkeys(("text", *kinds)):
        for key in dict.fromkeys(("text", kind, "content")):
            yield replace(thought, answer_type=kind, answer_key=key)


def _tells_them_apart(writers: Writers, form: ThoughtBlocks) -> bool:
    """Whether an answer's block is written as a plain answer is, and a thought's is not."""
    write, plain = writers(replace(form, for_all=True)), writers(None)
    if not (_shows(write, _THINKING, _THOUGHT) and _shows(write, _THINKING, _TEXT)):
        return False
    answer, both = _after_user(_ANSWER), _after_user(_THINKING)
    if _shows(plain, _ANSWER, _TEXT) and write(answer).split() != plain(answer).split():
        return False
    as_answers = replace(form, thought_type=form.answer_type, thought_key=form.answer_key)
    return write(both) != writers(as_answers)(both)


def _shows(write: SampleRenderer[str], message: Message, text: str) -> bool:
    """A template that does not know a shape prints it, with quotes around its texts."""
    written = write(_after_user(message))
    return text in written and f"{text}'" not in written and f'{text}"' not in written


def _after_user(message: Message) -> Conversation:
    """Many templates show only the last turn's thought."""
    return Conversation([PROBE_USER, message], add_generation_prompt=False)
