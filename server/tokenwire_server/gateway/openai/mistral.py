"""Where Mistral's API, which shares OpenAI's routes, has other shapes."""

from collections import defaultdict

from tokenwire.v1.chat_pb2 import ChatChunk, ToolCallDelta
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionResponse
from tokenwire.v1.model_pb2 import Model
from tokenwire_server.gateway.http.exchange import Json
from tokenwire_server.gateway.openai import shapes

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
    supported = {own.name for own in model.capabilities if own.supported}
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
        self._held: defaultdict[int, list[ToolCallDelta]] = defaultdict(list)

    def take(self, chunk: ChatChunk) -> list[ToolCallDelta]:
        held, whole = self._held[chunk.index], []
        for delta in chunk.tool_calls:
            if delta.name:
                whole += _joined(held)
            held.append(delta)
            if delta.is_complete:
                whole += _joined(held)
        return whole + _joined(held) if chunk.finish_reason else whole


def _joined(held: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """Empties the list, and returns the call that it held, if any."""
    arguments = "".join(delta.arguments for delta in held)
    calls = [
        ToolCallDelta(index=o.index, id=o.id, name=o.name, arguments=arguments) for o in held[:1]
    ]
    held.clear()
    return calls


class InfillWriter:
    """/v1/fim/completions answers in the shape of a chat."""

    def __init__(self) -> None:
        self._envelope: Json = {}

    def reply(self, response: CompletionResponse) -> Json:
        choices = [
            {"index": own.index, "message": _message(own.text), **shapes.ending(own)}
            for own in response.choices
        ]
        usage = shapes.usage(response.usage)
        return {**shapes.envelope(response, "chat.completion"), "choices": choices, "usage": usage}

    def events(self, chunk: CompletionChunk) -> bytes:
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
