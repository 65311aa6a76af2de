"""A conversation that the service has checked, as every renderer takes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The values of `reasoning_effort`, from the least to the most."""
INSTRUCTION_ROLES = ("system", "developer")


@dataclass(slots=True)
class TextPart:
    text: str


@dataclass(slots=True)
class Image:
    data: bytes
    """The file, not yet decoded."""
    key: str = ""
    """Equal for two images only if their files, sizes and cache salts are equal."""
    message_index: int = 0
    part_index: int = 0
    is_low_detail: bool = False
    processor_options: Mapping[str, Any] | None = None

    @property
    def field(self) -> str:
        return f"messages[{self.message_index}].parts[{self.part_index}]"


Part = TextPart | Image
"""One piece of a message's content. Each kind of content that we serve is a member of this type."""


@dataclass(slots=True)
class Call:
    """A tool call in an earlier assistant message."""

    id: str
    name: str
    arguments: dict[str, Any]
    arguments_text: str
    """`arguments` as JSON, and as the caller wrote them if that was an object."""

    @classmethod
    def unparsed(cls, id: str, name: str, text: str) -> "Call":
        """A call whose arguments are no JSON object, as when the model was cut off.

        Formats take only objects, so the text becomes the one argument.
        """
        arguments = {} if text.strip() in ("", "null") else {"unreadable_arguments": text}
        return cls(id, name, arguments, json.dumps(arguments, ensure_ascii=False))


CallsWriter = Callable[[Sequence[Call]], str]


@dataclass(slots=True, weakref_slot=True)
class Message:
    """Requests may share one, so it is never changed."""

    role: str
    content: str | list[Part]
    """A list only if the caller sent one, because templates may render the two differently."""
    name: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None
    """In a tool message, the call that it answers."""
    reasoning: str | None = None
    token_ids: Sequence[int] = ()
    """In an assistant message, the ids that the model sampled for it."""
    stop: str | int | None = None
    """The stop string or stop id that ended those ids, and that the content leaves out."""
    is_trained_on: bool = True
    """False leaves an assistant's message out of the mask."""
    calls_writer: CallsWriter | None = None
    """Set if the format cannot write these calls, so that they go into the text."""
    origins: tuple[int, ...] = ()
    """Where turns are to be found: the indexes of the caller's messages that this was made of."""

    def with_calls_in_text(self) -> "Message":
        """A renderer does this last, so that the writer's markers count as its own."""
        if not self.calls_writer:
            return self
        text = "\n".join([*filter(None, self.texts), self.calls_writer(self.calls)])
        return replace(self, content=text, calls=(), calls_writer=None)

    @property
    def texts(self) -> list[str]:
        content = self.content
        if isinstance(content, str):
            return [content]
        return [part.text for part in content if isinstance(part, TextPart)]

    @property
    def has_text(self) -> bool:
        """White space does not count."""
        return any(map(str.strip, self.texts))

    @property
    def images(self) -> list[Image]:
        content = self.content
        return [] if isinstance(content, str) else [p for p in content if isinstance(p, Image)]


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
    messages: Sequence[Message]
    tools: Sequence[Function] = ()
    add_generation_prompt: bool = True
    continue_final: bool = False
    """The model goes on with the last message, which is left open."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What the caller passes to the chat template."""
    reasoning_effort: str | None = None
    requires_reuse: bool = False
    """Sampled ids that cannot be kept are an error."""
    is_fitted: bool = False
    """It is in the form that the renderer needs, which must not rearrange it again."""

    @property
    def images(self) -> list[Image]:
        with_parts = (message for message in self.messages if type(message.content) is list)
        return [image for message in with_parts for image in message.images]
