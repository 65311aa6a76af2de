"""Renders conversations with a Jinja chat template."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.checkpoint.templates import WITH_IMAGES
from tokenwire_server.prompts.jinja.dialect import ChatTemplate
from tokenwire_server.prompts.jinja.incremental.cache import Histories
from tokenwire_server.prompts.jinja.sandbox import GLOBAL_NAMES
from tokenwire_server.prompts.shaping.placeholders import Placeholder, find_placeholder
from tokenwire_server.prompts.text.prompts import TextPrompts
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

RESERVED_VARIABLES = GLOBAL_NAMES | {
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
}


class JinjaRenderer:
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
        self._plain = self._with_tools = ChatTemplate(self.source, named_tokens, max_length)
        if "tool_use" in sources:
            self._with_tools = ChatTemplate(sources["tool_use"], named_tokens, max_length)
        self._with_images = None
        if WITH_IMAGES in sources:
            self._with_images = ChatTemplate(sources[WITH_IMAGES], named_tokens, max_length)
        self.effort_variables = self._plain.effort.variables | self._with_tools.effort.variables
        self._tokenizer = tokenizer
        self._reserved = RESERVED_VARIABLES | named_tokens.keys()
        self.missing: dict[Capability, str] = {}
        if not self._with_tools.shows_tools:
            self.missing[Capability.TOOLS] = "the model's chat template does not show tools"
        if not self._plain.effort.is_read and not self._with_tools.effort.is_read:
            self.missing[Capability.REASONING_EFFORT] = (
                "the model's chat template has no such setting"
            )
        literals = self._plain.template.literals | self._with_tools.template.literals
        if self._with_images:
            literals |= self._with_images.template.literals
        prompts = TextPrompts(tokenizer, literals, protect_markers, cache_bytes // 2, image_tokens)
        self.cache = prompts.cache
        self.histories = Histories(prompts, cache_bytes // 2)
        self.keeps_histories = self.histories.is_on and self._with_tools.template.takes_bookmarks
        if not protect_markers:
            self.missing[Capability.MARKER_PROTECTION] = (
                "the server runs with --no-marker-protection"
            )

    @cached_property
    def placeholder(self) -> Placeholder | None:
        # Samples with and without an image are compared, so both need the same template.
        return find_placeholder(partial(self.render, for_images=True), self._tokenizer)

    def render(self, conversation: Conversation, for_images: bool = False) -> Prompt:
        chosen = self._with_tools if conversation.tools else self._plain
        if self._with_images and ((images := conversation.images) or for_images):
            chosen = self._with_images
            if images and conversation.tools and not chosen.shows_tools:
                problem = "cannot be sent with tools: the model's template for images shows none"
                raise UnsupportedError(problem, field=images[0].field)
        check_variables(conversation, self._reserved)
        return self.histories.build(chosen.history.fit(conversation), chosen)

    def write(self, conversation: Conversation) -> str:
        return (self._with_tools if conversation.tools else self._plain).write(conversation)


def check_variables(conversation: Conversation, reserved: frozenset[str]) -> None:
    for name in sorted(reserved & conversation.variables.keys()):
        raise InvalidRequestError(f"may not set {name!r}", field="template_options.kwargs")
