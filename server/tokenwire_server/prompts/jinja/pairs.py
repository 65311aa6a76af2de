"""A reranker's template, which reads messages with the roles query and document.

vLLM and sentence-transformers agree on those. An instruction is a system message to the second,
and a variable to the first, so it is given as both.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.checkpoint.rerankers import PairPrompt
from tokenwire_server.prompts.jinja.sandbox import Template
from tokenwire_server.prompts.renderer import NO_CONTEXT
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

_ROLES = ("query", "document")
_SAMPLES = ("Wherefore", "Therefore")
_LONGEST_SAMPLE = 1 << 20


def sample_prompt(source: str) -> str:
    """What the template writes for a pair. Empty unless that shows both texts."""
    text = _trial(source, _ROLES)
    return text if all(sample in text for sample in _SAMPLES) else ""


def is_only_for_pairs(source: str) -> bool:
    names_both = all(role in source for role in _ROLES)
    return bool(names_both and sample_prompt(source)) and not any(
        sample in _trial(source, ("user", "assistant")) for sample in _SAMPLES
    )


def _trial(source: str, roles: Sequence[str]) -> str:
    messages = [{"role": role, "content": text} for role, text in zip(roles, _SAMPLES, strict=True)]
    try:
        return Template(source, _LONGEST_SAMPLE).render({"messages": messages})
    except (InvalidRequestError, StartupError):
        return ""


def _shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


class QueryFrame(NamedTuple):
    query: str
    instruction: str
    before: int
    """How many of a prompt's ids come before its document."""
    after: int


class PairRenderer:
    def __init__(
        self,
        prompt: PairPrompt,
        tokenizer: Tokenizer,
        named_tokens: Mapping[str, str],
        protect_markers: bool,
        max_length: int,
    ) -> None:
        self._template = Template(prompt.template, max_length)
        self._variables = {"add_generation_prompt": False, **prompt.variables, **named_tokens}
        self._prompts = TextPrompts(tokenizer, self._template.literals, protect_markers, 0)
        self._wrapping = tokenizer.wrapping if prompt.adds_special_tokens else ([], [])
        self.shows_instruction = self._ids("a", "b", "c") != self._ids("a", "b", "d")

    def frame(self, query: str, instruction: str) -> QueryFrame:
        one, other = (self._ids(query, sample, instruction) for sample in ("a", "0"))
        before, after = (_shared_start(one[::step], other[::step]) for step in (1, -1))
        return QueryFrame(query, instruction, before, after)

    def render(self, frame: QueryFrame, document: str) -> tuple[list[int], list[int], list[int]]:
        """The prompt's ids: those before the document, its own, and those after it."""
        ids = self._ids(frame.query, document, frame.instruction)
        end = max(len(ids) - frame.after, frame.before)
        return ids[: frame.before], ids[frame.before : end], ids[end:]

    def _ids(self, *texts: str) -> list[int]:
        # As a user's messages, all three are kept from spelling any control token.
        conversation = Conversation([Message("user", text) for text in texts])
        ids = list(self._prompts.build(conversation, NO_CONTEXT, self._write).ids)
        before, after = self._wrapping
        return ids if ids[: len(before)] == before and before else [*before, *ids, *after]

    def _write(self, conversation: Conversation) -> str:
        *pair, instruction = (message.content for message in conversation.messages)
        roles = [("system", instruction)] * bool(instruction) + [*zip(_ROLES, pair, strict=True)]
        messages = [{"role": role, "content": content} for role, content in roles]
        given = {"instruction": instruction} if instruction else {}
        return self._template.render({**self._variables, **given, "messages": messages})
