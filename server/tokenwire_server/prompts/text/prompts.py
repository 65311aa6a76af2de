"""From a renderer that writes text to a prompt, with only that renderer's own control tokens."""

from collections.abc import Callable, Collection

from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.overflow import check_fits
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.prompts.text.encoder import PromptEncoder
from tokenwire_server.prompts.text.guard import MarkerGuard
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import template_controls
from tokenwire_server.tokenizers.spellings import Spellings, split


class TextPrompts:
    def __init__(
        self,
        tokenizer: Tokenizer,
        literals: Collection[str],
        protect_markers: bool,
        cache_bytes: int,
        image_tokens: Collection[str] = (),
    ) -> None:
        """`literals` are the texts that the renderer itself writes or looks for."""
        controls = Spellings(template_controls(tokenizer, [*literals, *image_tokens]))
        self._tokenizer = tokenizer
        self.controls = controls
        self.encoder = PromptEncoder(tokenizer, controls, literals, cache_bytes)
        self.guard = (
            MarkerGuard(tokenizer, controls, literals, image_tokens) if protect_markers else None
        )
        self.cache = self.encoder.cache

    def build(
        self,
        conversation: Conversation,
        context: RenderContext,
        write: Callable[[Conversation], str],
    ) -> Prompt:
        text = write(conversation)
        check_fits(self._tokenizer, text, context.context_length)
        if self.guard:
            parts = self.guard.split(conversation, text, write)
        else:
            parts = split(self.controls.pattern, text)
        ids = self.encoder.encode(parts, context.cache_salt)
        return Prompt(ids, unplaced=conversation.images)
