"""A checked conversation, and the contract of a renderer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenwire_server.prompts.cache import IdCache


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]
    arguments_text: str
    """`arguments` as the caller wrote them."""


@dataclass(slots=True)
class Turn:
    role: str
    content: str | list[str]
    """A list if the caller sent parts."""
    name: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None
    reasoning: str | None = None
    token_ids: Sequence[int] = ()

    @property
    def parts(self) -> list[str]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(slots=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_openai_tool(self) -> dict[str, Any]:
        fields = {
            key: getattr(self, key) for key in ("name", "description", "parameters", "strict")
        }
        return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


@dataclass(slots=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[Function] = ()
    add_generation_prompt: bool = True
    continue_final: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    cache_salt: str = ""

    def template_variables(self) -> dict[str, Any]:
        """The caller's variables, with `reasoning_effort` under the names that templates read."""
        if (effort := self.reasoning_effort) is None:
            return dict(self.variables)
        return {"reasoning_effort": effort, "enable_thinking": effort != "none", **self.variables}


class Renderer(Protocol):
    unsupported: dict[str, str]
    """Why it lacks "tools" or "marker_protection", for each that it lacks."""
    source: str
    """The text of the chat template, if it has one."""
    cache: IdCache | None

    def render(self, conversation: Conversation) -> list[int]:
        """Returns the prompt, or raises InvalidRequestError. Called from several threads."""


def openai_message(turn: Turn, *, parts: bool, parsed_arguments: bool) -> dict[str, Any]:
    """The turn as templates expect it. Without `parts`, they are joined as vLLM joins them."""
    content = (
        [{"type": "text", "text": text} for text in turn.parts] if parts else "\n".join(turn.parts)
    )
    message: dict[str, Any] = {"role": turn.role, "content": content}
    if turn.name is not None:
        message["name"] = turn.name
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    if turn.reasoning is not None:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if parsed_arguments else call.arguments_text,
                },
            }
            for call in turn.calls
        ]
    return message


# A small exchange for finding out at start-up what a template does.
PROBE_TOOL = Function(
    "probe_tool",
    "Probes.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)
PROBE_CALL = Call("probe0001", PROBE_TOOL.name, {"key": "value"}, '{"key": "value"}')
