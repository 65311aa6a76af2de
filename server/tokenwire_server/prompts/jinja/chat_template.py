"""A chat template, together with what start-up learnt about it by rendering samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Part, TextPart
from tokenwire_server.chat.probes import PROBE_TOOL, SampleRenderer, probe_question
from tokenwire_server.prompts.history.fitter import HistoryFitter
from tokenwire_server.prompts.jinja.dialect import Dialect, find_dialect
from tokenwire_server.prompts.jinja.sandbox import Template
from tokenwire_server.prompts.shaping.effort import EffortMapping, find_effort_mapping
from tokenwire_server.prompts.shaping.schemas import ToolFitter

_OPEN_END = "TOKENWIREOPENEND "  # The space shows whether the template trims the content.


@dataclass(frozen=True)
class TemplateProfile:
    """What was learnt about a template. It prints as one fact to a line."""

    shows_tools: bool
    reads_effort: bool
    dialect: Dialect
    effort: EffortMapping

    def __str__(self) -> str:
        facts: dict[str, Any] = {"shows_tools": self.shows_tools, "reads_effort": self.reads_effort}
        for part in ("dialect", "effort"):
            facts |= {f"{part}.{name}": fact for name, fact in vars(getattr(self, part)).items()}
        return "\n".join(f"{name}: {_printable(fact)}" for name, fact in facts.items())


def _printable(fact: Any) -> Any:
    return sorted(fact) if isinstance(fact, frozenset) else fact


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], max_length: int) -> None:
        self.template = template = Template(source, max_length)
        self._named_tokens = named_tokens
        dialect = find_dialect(self._writer, "developer" in template.literals, source)
        self.write = write = self._writer(dialect)
        self._effort = effort = find_effort_mapping(write, template.variables, template.literals)
        self.history = HistoryFitter(write)
        self.tools = ToolFitter(write)
        self.profile = TemplateProfile(
            shows_tools=write.shows(probe_question(), PROBE_TOOL.name),
            reads_effort=not effort.variables.isdisjoint(template.variables),
            dialect=dialect,
            effort=effort,
        )

    def render(self, conversation: Conversation) -> str:
        return self._render(self.profile.dialect, conversation)

    def variables(
        self, dialect: Dialect, conversation: Conversation, messages: Sequence[dict[str, Any]]
    ) -> dict[str, Any]:
        """All that the template reads. `messages` are in the dialect's shape already."""
        effort = conversation.reasoning_effort
        return {
            "documents": None,
            **(self._effort.variables_for(effort) if effort else {}),
            **conversation.variables,
            **self._named_tokens,
            "messages": messages,
            "tools": [dialect.tool(tool) for tool in conversation.tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }

    def _writer(self, dialect: Dialect) -> SampleRenderer[str]:
        return SampleRenderer(partial(self._render, dialect), "")

    def _render(self, dialect: Dialect, conversation: Conversation) -> str:
        messages = conversation.messages
        if conversation.continue_final:  # The text is marked where it ends, and cut there below.
            *parts, last = messages[-1].texts
            last += _OPEN_END
            content = list[Part](map(TextPart, [*parts, last])) if parts else last
            messages = [*messages[:-1], replace(messages[-1], content=content)]
        shaped = list(map(dialect.message, messages))
        text = self.template.render(self.variables(dialect, conversation, shaped))
        return _cut_at_open_end(text) if conversation.continue_final else text


def _cut_at_open_end(text: str) -> str:
    before, found, after = text.rpartition(_OPEN_END.strip())
    if not found:
        raise InvalidRequestError(
            "the chat template does not show the last message",
            field="template_options.continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
