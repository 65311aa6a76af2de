"""Sample conversations, and the way to render them, for finding out what a chat format does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Call, Conversation, Function, Message, Part

_Output = TypeVar("_Output")


@dataclass(frozen=True)
class SampleRenderer(Generic[_Output]):
    """Renders samples to text, bytes or ids. A format may refuse a sample, which is no error."""

    render: Callable[[Conversation], _Output]
    if_refused: _Output
    refusals: tuple[type[Exception], ...] = (InvalidRequestError,)

    def __call__(self, sample: Conversation) -> _Output:
        try:
            return self.render(sample)
        except self.refusals:
            return self.if_refused

    def shows(self: "SampleRenderer[str]", sample: Conversation, *texts: str) -> bool:
        """Whether the format accepts the sample and writes each of the texts."""
        written = self(sample)
        return bool(written) and all(text in written for text in texts)


PROBE_USER = Message("user", "Hi")
PROBE_TOOL = Function(
    "probe_tool",
    "Probes.",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)


def probe_call(number: int) -> Call:
    """A call whose argument is a text that nothing else in a prompt spells."""
    value = f"probe-value-{number}"
    return Call(f"probe000{number}", PROBE_TOOL.name, {"key": value}, f'{{"key": "{value}"}}')


PROBE_CALL = probe_call(1)


def probe_question(tool: Function = PROBE_TOOL) -> Conversation:
    return Conversation([PROBE_USER], [tool])


def probe_answer(answer: Message) -> Conversation:
    """The assistant's message between two questions."""
    return Conversation([PROBE_USER, answer, PROBE_USER])


def probe_round(calling: Message) -> Conversation:
    """A question, the assistant's message, and a result for each of its calls."""
    results = [Message("tool", "Done", call_id=call.id) for call in calling.calls]
    return Conversation([PROBE_USER, calling, *results], [PROBE_TOOL])


def probe_content(role: str, content: str | list[Part]) -> Conversation:
    """The shortest usual conversation in which a message of this role has this content."""
    message, user = Message(role, content), PROBE_USER
    if role == "tool":
        message.call_id = PROBE_CALL.id
        return Conversation([user, Message("assistant", "", calls=[PROBE_CALL]), message])
    return Conversation(
        {"user": [message], "assistant": [user, message, user]}.get(role, [message, user])
    )
