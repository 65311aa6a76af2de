"""The shapes in which a chat template takes messages and tools, and how to find them out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenwire_server.chat.conversation import Function, Message, Part, TextPart
from tokenwire_server.chat.probes import (
    PROBE_CALL,
    PROBE_TOOL,
    SampleRenderer,
    probe_answer,
    probe_content,
    probe_question,
    probe_round,
)
from tokenwire_server.prompts.jinja.thought_blocks import ThoughtBlocks, find_thought_blocks
from tokenwire_server.prompts.shaping.openai_dicts import openai_message

_PROBE_TEXT = "probe-one"
_PROBE_PARTS: list[Part] = [TextPart(_PROBE_TEXT), TextPart("probe-two")]
_EMPTY_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Dialect:
    knows_developer: bool
    """Otherwise a developer's message is given as a system message."""
    takes_parts: frozenset[str] = frozenset()
    """The roles whose content may be a list of parts."""
    needs_parts: frozenset[str] = frozenset()
    """The roles whose content must be one."""
    needs_reasoning: bool = False
    """It refuses an assistant's message that has not even an empty thought."""
    thought_blocks: ThoughtBlocks | None = None
    """Set if it writes a thought only from a block of the content."""
    parsed_arguments: bool = True
    """A call's arguments are given as an object, not as JSON text."""
    null_beside_calls: bool = False
    """A message with calls and no text has None as its content, not an empty string."""
    tool_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the optional fields of a tool that the template cannot do without."""

    def message(self, message: Message) -> dict[str, Any]:
        message = message.with_calls_in_text()
        if self.needs_reasoning and message.role == "assistant" and message.reasoning is None:
            message = replace(message, reasoning="")
        as_parts = isinstance(message.content, list) and (
            message.role in self.takes_parts or bool(message.images)
        )
        shaped = openai_message(message, parts=as_parts, parsed_arguments=self.parsed_arguments)
        if not as_parts and message.role in self.needs_parts:
            shaped["content"] = [{"type": "text", "text": shaped["content"]}]
        if message.calls and self.null_beside_calls and not any(message.texts):
            shaped["content"] = None
        if message.role == "developer" and not self.knows_developer:
            shaped["role"] = "system"
        if self.thought_blocks and message.role == "assistant":
            return self.thought_blocks.applied_to(shaped, message.reasoning)
        return shaped

    def tool(self, tool: Function) -> dict[str, Any]:
        lacking = {k: empty for k, empty in self.tool_defaults.items() if getattr(tool, k) is None}
        return (replace(tool, **lacking) if lacking else tool).as_openai_tool()


Writers = Callable[[Dialect], SampleRenderer[str]]
"""Gives the template's renderer for a dialect that is being tried."""


def find_dialect(writers: Writers, knows_developer: bool, source: str) -> Dialect:
    """The order matters: each step's samples are rendered with what the earlier ones found."""
    dialect = _with_content(writers, Dialect(knows_developer), "user")
    dialect = _with_calls(writers, _with_reasoning(writers, dialect))
    for role in ("system", "developer", "assistant", "tool"):
        dialect = _with_content(writers, dialect, role)
    dialect = _with_tool_defaults(writers, dialect)
    blocks = find_thought_blocks(
        lambda form: writers(replace(dialect, thought_blocks=form)), source
    )
    return replace(dialect, thought_blocks=blocks)


def _with_content(writers: Writers, dialect: Dialect, role: str) -> Dialect:
    def shows(content: str | list[Part]) -> bool:
        write = writers(replace(dialect, takes_parts=dialect.takes_parts | {role}))
        text = write(probe_content(role, content))
        # A template that does not know parts prints the list itself, with quotes.
        texts = Message(role, content).texts
        return all(p in text and f"{p}'" not in text and f'{p}"' not in text for p in texts)

    if not shows(_PROBE_TEXT) and shows(_PROBE_PARTS[:1]):
        dialect = replace(dialect, needs_parts=dialect.needs_parts | {role})
    if shows(_PROBE_PARTS):
        dialect = replace(dialect, takes_parts=dialect.takes_parts | {role})
    return dialect


def _with_reasoning(writers: Writers, dialect: Dialect) -> Dialect:
    without, empty = (
        writers(dialect).shows(probe_answer(Message("assistant", "Yes", reasoning=thought)))
        for thought in (None, "")
    )
    return replace(dialect, needs_reasoning=empty and not without)


def _with_calls(writers: Writers, dialect: Dialect) -> Dialect:
    """The first form that shows a call, or else the first that the template at least accepts."""
    forms = [
        replace(dialect, null_beside_calls=is_null, parsed_arguments=is_parsed)
        for is_null in (False, True)
        for is_parsed in (True, False)
    ]
    answered = probe_round(Message("assistant", "", calls=[PROBE_CALL]))
    unanswered = replace(answered, messages=answered.messages[:2])
    for sample, wanted in ((answered, PROBE_CALL.arguments["key"]), (unanswered, "")):
        for form in forms:
            if writers(form).shows(sample, wanted):
                return form
    return forms[0]


def _with_tool_defaults(writers: Writers, dialect: Dialect) -> Dialect:
    def shows(**changes: Any) -> bool:
        sample = probe_question(replace(PROBE_TOOL, **changes))
        return writers(dialect).shows(sample, PROBE_TOOL.name)

    if not shows():
        return dialect
    needed = {name: empty for name, empty in _EMPTY_TOOL.items() if not shows(**{name: None})}
    return replace(dialect, tool_defaults=needed)
