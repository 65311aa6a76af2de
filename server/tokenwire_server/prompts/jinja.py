"""Renders conversations with a Jinja chat template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Message, Part, Text
from tokenwire_server.chat.probes import PROBE_CALL, PROBE_TOOL
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.template import GLOBAL_NAMES, Template
from tokenwire_server.prompts.template_input import openai_message, template_variables
from tokenwire_server.prompts.text_prompts import TextPrompts
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

RESERVED_VARIABLES = GLOBAL_NAMES | {
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
}
_OPEN_END = "TOKENWIREOPENEND "  # The space shows whether the template trims the content.
_PROBE_PARTS = [Text("probe-one"), Text("probe-two")]


class ChatTemplate:
    """A template, with the shapes of input that it was found to take."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], max_length: int) -> None:
        self.template = Template(source, max_length)
        self._named_tokens = named_tokens
        self._knows_developer = "developer" in self.template.literals
        self._takes_parts: set[str] = set()
        self._needs_parts: set[str] = set()
        self._parsed_arguments = True
        self._probe_content("user")
        called = Conversation([Message("user", "Hi"), Message("assistant", "", calls=[PROBE_CALL])])
        if not self._try(replace(called, tools=[PROBE_TOOL])):
            self._parsed_arguments = False
            self._parsed_arguments = not self._try(replace(called, tools=[PROBE_TOOL]))
        for role in ("system", "developer", "assistant", "tool"):
            self._probe_content(role)
        self.shows_tools = PROBE_TOOL.name in self._try(
            Conversation(called.messages[:1], [PROBE_TOOL])
        )

    def render(self, conversation: Conversation) -> str:
        messages = conversation.messages
        if conversation.continue_final:
            *parts, last = messages[-1].texts
            last += _OPEN_END
            content = list(map(Text, [*parts, last])) if parts else last
            messages = [*messages[:-1], replace(messages[-1], content=content)]
        text = self.template.render(
            {
                "documents": None,
                **template_variables(conversation),
                **self._named_tokens,
                "messages": [self._message(message) for message in messages],
                "tools": [tool.as_openai_tool() for tool in conversation.tools] or None,
                "add_generation_prompt": conversation.add_generation_prompt,
            }
        )
        return _cut_at_open_end(text) if conversation.continue_final else text

    def _message(self, message: Message) -> dict[str, Any]:
        as_parts = isinstance(message.content, list) and message.role in self._takes_parts
        shaped = openai_message(message, parts=as_parts, parsed_arguments=self._parsed_arguments)
        if not as_parts and message.role in self._needs_parts:
            shaped["content"] = [{"type": "text", "text": shaped["content"]}]
        if message.role == "developer" and not self._knows_developer:
            shaped["role"] = "system"
        return shaped

    def _probe_content(self, role: str) -> None:
        def shows(content: str | list[Part]) -> bool:
            message, user = Message(role, content), Message("user", "Hi")
            if role == "tool":
                call = Message("assistant", "", calls=[PROBE_CALL])
                messages = [user, call, replace(message, call_id=PROBE_CALL.id)]
            else:
                messages = {"user": [message], "assistant": [user, message, user]}.get(
                    role, [message, user]
                )
            text = self._try(Conversation(messages))
            # A template that does not know parts prints the list itself, with quotes.
            return all(
                p in text and f"{p}'" not in text and f'{p}"' not in text for p in message.texts
            )

        self._takes_parts.add(role)
        if not shows(_PROBE_PARTS[0].text) and shows(_PROBE_PARTS[:1]):
            self._needs_parts.add(role)
        if not shows(_PROBE_PARTS):
            self._takes_parts.remove(role)

    def _try(self, conversation: Conversation) -> str:
        try:
            return self.render(conversation)
        except InvalidRequestError:
            return ""


def _cut_at_open_end(text: str) -> str:
    before, found, after = text.rpartition(_OPEN_END.strip())
    if not found:
        raise InvalidRequestError(
            "the chat template does not show the last message",
            field="template_options.continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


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
    ) -> None:
        """`sources` has the template "default", and maybe "tool_use" for requests with tools."""
        if "default" not in sources:
            raise StartupError(
                f"None of the model's chat templates ({', '.join(sources)}) is named default. "
                "Give one with --chat-template."
            )
        self.source = sources["default"]
        self._plain = self._with_tools = ChatTemplate(self.source, named_tokens, max_length)
        if "tool_use" in sources:
            self._with_tools = ChatTemplate(sources["tool_use"], named_tokens, max_length)
        self._reserved = RESERVED_VARIABLES | named_tokens.keys()
        self.missing: dict[Capability, str] = {}
        if not self._with_tools.shows_tools:
            self.missing[Capability.TOOLS] = "the model's chat template does not show tools"
        literals = self._plain.template.literals | self._with_tools.template.literals
        self._prompts = TextPrompts(tokenizer, literals, protect_markers, cache_bytes)
        self.cache = self._prompts.cache
        if not protect_markers:
            self.missing[Capability.MARKER_PROTECTION] = (
                "the server runs with --no-marker-protection"
            )

    def render(self, conversation: Conversation) -> Prompt:
        chosen = self._with_tools if conversation.tools else self._plain
        check_variables(conversation, self._reserved)
        reads_effort = chosen.template.variables & {"reasoning_effort", "enable_thinking"}
        if conversation.reasoning_effort not in (None, "none") and not reads_effort:
            raise UnsupportedError(
                "the model's chat template has no such setting",
                field="template_options.reasoning_effort",
            )
        return self._prompts.build(conversation, chosen.render)


def check_variables(conversation: Conversation, reserved: frozenset[str]) -> None:
    for name in sorted(reserved & conversation.variables.keys()):
        raise InvalidRequestError(f"may not set {name!r}", field="template_options.kwargs")
