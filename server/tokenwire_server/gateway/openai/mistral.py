"""Where Mistral's API, which shares OpenAI's routes, has other shapes."""

from collections import defaultdict

from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionResponse
from tokenwire.v1.model_pb2 import Model
from tokenwire_server.chat.events import Arguments, CallEnd, CallStart, Event
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.openai import shapes
from tokenwire_server.service.reply_parts import ReplyPart, completion_chunk

_CAPABILITIES = {
    "completion_chat": "chat",
    "function_calling": "tools",
    "completion_fim": "fill_in_the_middle",
    "vision": "images",
}


def is_its_sdk(user_agent: str | None) -> bool:
    """It drops OpenAI's reasoning fields, and fails on a call that comes in pieces."""
    return (user_agent or "").startswith("mistral-client-")


def card(model: Model) -> Json:
    supported = {capability.name for capability in model.capabilities if capability.supported}
    capabilities = {theirs: ours in supported for theirs, ours in _CAPABILITIES.items()}
    length = {"max_context_length": model.context_length} if model.context_length else {}
    capabilities["reasoning"] = bool(model.reasoning_parser)
    return {"type": "base", "capabilities": capabilities, **length}


def thinking_content(reasoning: str, text: str) -> list[Json]:
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
    return [thought, {"type": "text", "text": text}] if text else [thought]


class WholeCalls:
    """Holds back each call of a stream until it is over."""

    def __init__(self) -> None:
        self._held: defaultdict[int, list[Event]] = defaultdict(list)

    def take(self, part: ReplyPart[ChatChunk]) -> list[Event]:
        """The events that may be sent now."""
        held, ready = self._held[part.index], []
        for event in part.events:
            if isinstance(event, CallStart | CallEnd):
                ready += held
                held.clear()
            (held if isinstance(event, CallStart | Arguments) else ready).append(event)
        if part.details is not None and part.details.finish_reason:
            ready += held
        return ready


class InfillWriter:
    """/v1/fim/completions answers in the shape of a chat."""

    def __init__(self) -> None:
        self._envelope: Json = {}

    def reply(self, response: CompletionResponse) -> Json:
        choices = [
            {"index": choice.index, "message": _message(choice.text), **shapes.ending(choice)}
            for choice in response.choices
        ]
        usage = shapes.usage(response.usage)
        return {**shapes.envelope(response, "chat.completion"), "choices": choices, "usage": usage}

    def events(self, part: ReplyPart[CompletionChunk]) -> bytes:
        chunk = completion_chunk(part)
        self._envelope = self._envelope or shapes.envelope(chunk, "chat.completion.chunk")
        choice = {"index": chunk.index, "delta": _message(chunk.text), **shapes.ending(chunk)}
        usage = (
            {"usage": shapes.usage(chunk.usage)}
            if chunk.HasField("usage")
            else shapes.running_usage(chunk)
        )
        return shapes.event({**self._envelope, "choices": [choice], **usage})


def _message(text: str) -> Json:
    return {"role": "assistant", "content": text}
