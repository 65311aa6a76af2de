"""Finds out which shapes of input a chat template takes, and gives it conversations in those."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Function, Message, Part, TextPart
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_TOOL,
    probe_content,
    probe_question,
    probe_round,
)
from tokenwire_server.prompts.jinja.incremental.bookmarks import Bookmark, Shaped
from tokenwire_server.prompts.jinja.sandbox import Template
from tokenwire_server.prompts.shaping.effort import EffortMapping
from tokenwire_server.prompts.shaping.openai_dicts import openai_message
from tokenwire_server.prompts.shaping.repair import HistoryFitter

_OPEN_END = "TOKENWIREOPENEND "  # The space shows whether the template trims the content.
_PROBE_TEXT = "probe-one"
_PROBE_PARTS: list[Part] = [TextPart(_PROBE_TEXT), TextPart("probe-two")]


class ChatTemplate:
    """A template, with the shapes of input that it was found to take."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], max_length: int) -> None:
        self.template = Template(source, max_length)
        self._named_tokens = named_tokens
        self._knows_developer = "developer" in self.template.literals
        self._takes_parts: set[str] = set()
        self._needs_parts: set[str] = set()
        self._parsed_arguments = True
        self._null_beside_calls = False
        self._needs_reasoning = False
        self._tool_defaults: dict[str, Any] = {}
        self._probe_content("user")
        self._probe_reasoning()
        self._probe_calls()
        for role in ("system", "developer", "assistant", "tool"):
            self._probe_content(role)
        self.shows_tools = self._shows_tool(PROBE_TOOL)
        if self.shows_tools and not self._shows_tool(replace(PROBE_TOOL, description=None)):
            self._tool_defaults["description"] = ""
        if self.shows_tools and not self._shows_tool(replace(PROBE_TOOL, parameters=None)):
            self._tool_defaults["parameters"] = {"type": "object", "properties": {}}
        self.effort = EffortMapping(
            self.template.variables,
            self.template.literals,
            lambda variables: self.write(
                Conversation([Message("user", "Hi")], variables=variables)
            ),
        )
        self.history = HistoryFitter(self.write)

    def render(self, conversation: Conversation) -> str:
        messages = conversation.messages
        if conversation.continue_final:
            *parts, last = messages[-1].texts
            last += _OPEN_END
            content = list[Part](map(TextPart, [*parts, last])) if parts else last
            messages = [*messages[:-1], replace(messages[-1], content=content)]
        text = self.template.render(self._variables(conversation, [*map(self._message, messages)]))
        return _cut_at_open_end(text) if conversation.continue_final else text

    def render_from(self, start: Bookmark | None, rest: Conversation) -> tuple[str, Bookmark]:
        """`rest` has the messages that follow all but the last of the bookmark's."""
        messages = [*(start.messages[:-1] if start else ()), *map(self._message, rest.messages)]
        return self.template.render_from(start, self._variables(rest, messages))

    def _variables(self, conversation: Conversation, messages: Shaped) -> dict[str, Any]:
        effort = conversation.reasoning_effort
        return {
            "documents": None,
            **(self.effort.variables_for(effort) if effort else {}),
            **conversation.variables,
            **self._named_tokens,
            "messages": messages,
            "tools": [self._tool(tool) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }

    def _message(self, message: Message) -> dict[str, Any]:
        if self._needs_reasoning and message.role == "assistant" and message.reasoning is None:
            message = replace(message, reasoning="")
        as_parts = isinstance(message.content, list) and (
            message.role in self._takes_parts or bool(message.images)
        )
        shaped = openai_message(message, parts=as_parts, parsed_arguments=self._parsed_arguments)
        if not as_parts and message.role in self._needs_parts:
            shaped["content"] = [{"type": "text", "text": shaped["content"]}]
        if message.calls and self._null_beside_calls and not any(message.texts):
            shaped["content"] = None
        if message.role == "developer" and not self._knows_developer:
            shaped["role"] = "system"
        return shaped

    def _tool(self, tool: Function) -> dict[str, Any]:
        """Description and parameters are optional, but some templates fail without them."""
        lacking = {k: empty for k, empty in self._tool_defaults.items() if getattr(tool, k) is None}
        return (replace(tool, **lacking) if lacking else tool).as_openai_tool()

    def _shows_tool(self, tool: Function) -> bool:
        return tool.name in self.write(probe_question(tool))

    def _probe_reasoning(self) -> None:
        """Some templates refuse an assistant's message that has not even an empty thought."""
        question = Message("user", "Hi")
        without, empty = (
            Conversation([question, Message("assistant", "Yes", reasoning=own), question])
            for own in (None, "")
        )
        self._needs_reasoning = not self.write(without) and bool(self.write(empty))

    def _probe_calls(self) -> None:
        """Chooses the forms of a call's arguments, and of no content, with which the call shows."""
        sample = probe_round(Message("assistant", "", calls=[PROBE_CALL]))
        forms = list(product((False, True), (True, False)))
        # If no form shows the call, the first that the template at least accepts is used.
        for conversation, wanted in (
            (sample, PROBE_CALL.arguments["key"]),
            (replace(sample, messages=sample.messages[:2]), ""),
        ):
            for self._null_beside_calls, self._parsed_arguments in forms:
                if (text := self.write(conversation)) and wanted in text:
                    return
        self._null_beside_calls, self._parsed_arguments = forms[0]

    def _probe_content(self, role: str) -> None:
        def shows(content: str | list[Part]) -> bool:
            text = self.write(probe_content(role, content))
            # A template that does not know parts prints the list itself, with quotes.
            texts = Message(role, content).texts
            return all(p in text and f"{p}'" not in text and f'{p}"' not in text for p in texts)

        self._takes_parts.add(role)
        if not shows(_PROBE_TEXT) and shows(_PROBE_PARTS[:1]):
            self._needs_parts.add(role)
        if not shows(_PROBE_PARTS):
            self._takes_parts.remove(role)

    def write(self, conversation: Conversation) -> str:
        """As `render`, but "" if the template refuses the conversation."""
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
