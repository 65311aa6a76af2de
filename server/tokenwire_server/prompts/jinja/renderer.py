"""Renders conversations with a Jinja chat template."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.checkpoint.templates import WITH_IMAGES
from tokenwire_server.prompts.jinja.chat_template import ChatTemplate
from tokenwire_server.prompts.jinja.sandbox import GLOBAL_NAMES
from tokenwire_server.prompts.renderer import NO_CONTEXT, RenderContext
from tokenwire_server.prompts.shaping.placeholders import Placeholder, find_placeholder
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

RESERVED_VARIABLES = GLOBAL_NAMES | {
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
}


class JinjaRenderer:
    keeps_messages = False

    def __init__(
        self,
        sources: Mapping[str, str],
        tokenizer: Tokenizer,
        named_tokens: Mapping[str, str],
        *,
        protect_markers: bool,
        max_length: int,
        cache_bytes: int,
        image_tokens: Collection[str] = (),
    ) -> None:
        """`sources` has the template "default", and maybe "tool_use" for requests with tools.

        `image_tokens` are those that the model fills with pixels. No caller's text may yield one.
        """
        if "default" not in sources:
            raise StartupError(
                f"None of the model's chat templates ({', '.join(sources)}) is named default. "
                "Give one with --chat-template."
            )
        self.source = sources["default"]
        self.templates = {
            name: ChatTemplate(sources[name], named_tokens, max_length)
            for name in ("default", "tool_use", WITH_IMAGES)
            if name in sources
        }
        for name, template in self.templates.items():
            log.debug("The %s chat template:\n%s", name, template.profile)
        self._plain = self.templates["default"]
        self._with_tools = self.templates.get("tool_use", self._plain)
        self._with_images = self.templates.get(WITH_IMAGES)
        plain, with_tools = self._plain.profile, self._with_tools.profile
        self.effort_variables = plain.effort.variables | with_tools.effort.variables
        self.write = SampleRenderer(lambda sample: self._for_text(sample).render(sample), "")
        self._tokenizer = tokenizer
        self._reserved = RESERVED_VARIABLES | named_tokens.keys()
        self.missing: dict[Capability, str] = {}
        if not with_tools.shows_tools:
            self.missing[Capability.TOOLS] = "the model's chat template does not show tools"
        if not plain.reads_effort and not with_tools.reads_effort:
            self.missing[Capability.REASONING_EFFORT] = (
                "the model's chat template has no such setting"
            )
        literals = {text for chat in self.templates.values() for text in chat.template.literals}
        self.prompts = TextPrompts(tokenizer, literals, protect_markers, cache_bytes, image_tokens)
        self.cache = self.prompts.cache
        if not protect_markers:
            self.missing[Capability.MARKER_PROTECTION] = (
                "the server runs with --no-marker-protection"
            )

    @cached_property
    def placeholder(self) -> Placeholder | None:
        # Samples with and without an image are compared, so both need the same template.
        return find_placeholder(partial(self.render, for_images=True), self._tokenizer)

    def render(
        self,
        conversation: Conversation,
        context: RenderContext = NO_CONTEXT,
        for_images: bool = False,
    ) -> Prompt:
        fitted, template = self.choose(conversation, context, for_images)
        return self.prompts.build(fitted, context, template.render)

    def fit(self, conversation: Conversation, context: RenderContext) -> Conversation:
        return self.choose(conversation, context)[0]

    def choose(
        self, conversation: Conversation, context: RenderContext, for_images: bool = False
    ) -> tuple[Conversation, ChatTemplate]:
        """Checks the conversation, chooses its template, and rearranges it for that template."""
        chosen = self._for_text(conversation)
        if self._with_images and ((images := conversation.images) or for_images):
            chosen = self._with_images
            if images and conversation.tools and not chosen.profile.shows_tools:
                problem = "cannot be sent with tools: the model's template for images shows none"
                raise UnsupportedError(problem, field=images[0].field)
        check_variables(conversation, self._reserved)
        if conversation.is_fitted:
            return conversation, chosen
        fitted = chosen.history.fit(conversation, context.write_calls)
        return replace(fitted, tools=chosen.tools.fit(fitted.tools, context.cache_salt)), chosen

    def _for_text(self, conversation: Conversation) -> ChatTemplate:
        return self._with_tools if conversation.tools else self._plain


def check_variables(conversation: Conversation, reserved: frozenset[str]) -> None:
    for name in sorted(reserved & conversation.variables.keys()):
        raise InvalidRequestError(f"may not set {name!r}", field="template_options.kwargs")
