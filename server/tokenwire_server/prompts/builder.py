"""Renders a conversation, puts sampled ids back into it, and on request finds its messages."""

import hashlib
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.stages import Phase
from tokenwire_server.formats.writing import write_calls
from tokenwire_server.prompts.renderer import RenderContext, Renderer
from tokenwire_server.prompts.turns.delimiters import TurnDelimiters
from tokenwire_server.prompts.turns.finder import TurnFinder, by_origin
from tokenwire_server.prompts.turns.landmarks import find_texts
from tokenwire_server.prompts.turns.sampled_ids import IdSplicer
from tokenwire_server.prompts.turns.spans import add_spans
from tokenwire_server.prompts.turns.spelling import Spelled, Speller
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import decode

_HEADER_TOKENS = 64
_LARGEST_CACHED_DELIMITERS = 64 << 10


class PromptBuilder:
    def __init__(
        self, renderer: Renderer, tokenizer: Tokenizer, format: Format, eos_ids: frozenset[int]
    ) -> None:
        self._renderer = renderer
        self._tokenizer = tokenizer
        self._format = format
        self._write_calls = partial(write_calls, format.syntax)
        self._eos_ids = eos_ids
        self._speller = speller = Speller(tokenizer)
        enders = [re.escape(speller[token_id]) for token_id in sorted(eos_ids & speller.controls)]
        self._eos = re.compile(b"|".join(enders) or b"(?!)")
        self._thought_markers = [
            part.encode() if (token_id := tokenizer.token_id(part)) is None else speller[token_id]
            for text in format.syntax.thought or ()
            for part in format.markers.split(text.strip())[:2]
            if part.strip() and not format.syntax.answer
        ]
        self._delimiters: LRUCache[bytes, TurnDelimiters] = LRUCache(32)
        self._lock = threading.Lock()

    def build(self, conversation: Conversation, context: RenderContext, with_spans: bool) -> Prompt:
        context = context._replace(write_calls=self._write_calls)
        if conversation.continue_final:
            return self._build_continued(conversation, context, with_spans)
        return self._build(conversation, context, with_spans)

    def _build(
        self, conversation: Conversation, context: RenderContext, with_spans: bool
    ) -> Prompt:
        prompt, messages = self._renderer.render(conversation, context), conversation.messages
        with_ids = [index for index, message in enumerate(messages) if message.token_ids]
        if not with_ids and not with_spans:
            return prompt

        def spell(variant: Conversation) -> bytes:
            return self._speller.spell(self._renderer.render(variant, context).ids)

        spelled = Spelled(self._speller, prompt.ids)
        fitted = self._fitted(conversation, context)
        delimiters = self._delimiters_for(conversation, spell)
        finder = TurnFinder(fitted, spelled.text, delimiters, self._eos)
        texts, found = None, None if with_spans else finder.by_headers()
        if found is None:
            texts = find_texts(fitted, spelled.text, spell)
            found = None if texts is None else finder.between(texts)
        if with_spans and (found is None or finder.misses_a_turn(found)):
            raise UnsupportedError(
                "the chat template does not show where this conversation's turns begin and end",
                field="return_assistant_mask",
            )
        turns = by_origin(found or {}, fitted.messages)
        splicer = IdSplicer(conversation, spelled, self._speller, self._format, self._eos_ids)
        ids, kept = splicer.splice(turns, with_ids)
        reencoded = [index for index in with_ids if index not in kept]
        prompt = replace(prompt, ids=ids, kept=list(kept), reencoded=reencoded)
        if not with_spans:
            return prompt
        if [message.origins for message in fitted.messages] != [(n,) for n in range(len(messages))]:
            texts = find_texts(conversation, spelled.text, spell)
        return add_spans(prompt, self._speller, messages, texts or {}, turns, kept)

    def _fitted(self, conversation: Conversation, context: RenderContext) -> Conversation:
        """The messages that the format wrote, each with the caller's that it was made of."""
        numbered = [replace(m, origins=(n,)) for n, m in enumerate(conversation.messages)]
        return self._renderer.fit(replace(conversation, messages=numbered), context)

    def _build_continued(
        self, conversation: Conversation, context: RenderContext, with_spans: bool
    ) -> Prompt:
        """The last message may open a thought for the model to go on with.

        Many templates put a thought or an answer's header before an assistant's text, so the
        prompt would have two openers. Then the thought is appended to a generation prompt instead.
        """
        tokenizer, format = self._tokenizer, self._format
        *earlier, last = conversation.messages
        text, block = "\n".join(last.texts), format.syntax.thought
        if not block or not earlier or (thought := format.open_thought(text)) is None:
            return self._build(conversation, context, with_spans)
        with suppress(InvalidRequestError):  # Some templates cut a thought out of the text.
            prompt = self._build(conversation, context, with_spans)
            tail = prompt.ids[-len(text.encode()) - _HEADER_TOKENS :]
            before = decode(tokenizer.decoder(skip_special=False), tail).rpartition(text.strip())[0]
            if format.phase_after(before) is Phase.UNDECIDED:
                return prompt
        asking = replace(
            conversation, messages=earlier, continue_final=False, add_generation_prompt=True
        )
        prompt = self._build(asking, context, with_spans)
        segments: list[str | int] = []
        match format.start(prompt.ids, "", ()).phase:
            case Phase.THINKING:
                thought = thought.lstrip(format.syntax.padding)
            case Phase.UNDECIDED:
                parts = format.markers.split(block.opener)
                segments += [tokenizer.special_tokens.get(part, part) for part in parts]
            case _:
                raise UnsupportedError(
                    "the last message opens a thought, but the chat template has thinking "
                    "turned off",
                    field="template_options.continue_final_message",
                )
        segments = [segment for segment in (*segments, thought) if segment != ""]
        ids = [*prompt.ids, *tokenizer.encode_segments(segments, frozenset())]
        if with_spans:
            appended = range(len(prompt.ids), len(ids))
            prompt.sampled = [*prompt.sampled, *[appended] * last.is_trained_on]
            prompt.message_spans = [*prompt.message_spans, appended]
        reencoded = [*prompt.reencoded, *([len(earlier)] if last.token_ids else [])]
        return replace(prompt, ids=ids, reencoded=reencoded)

    def _delimiters_for(
        self, conversation: Conversation, spell: Callable[[Conversation], bytes]
    ) -> TurnDelimiters:
        """They are found once for each combination of the settings that can change them."""
        settings = (conversation.variables, conversation.reasoning_effort, bool(conversation.tools))
        key = hashlib.sha256(ascii(settings).encode()).digest()
        with self._lock:
            found = self._delimiters.get(key)
        if not found:
            found = TurnDelimiters(SampleRenderer(spell, b""), conversation, self._thought_markers)
            if found.size <= _LARGEST_CACHED_DELIMITERS:
                with self._lock:
                    self._delimiters[key] = found
        return found
