"""A conversation in the shapes that chat templates read, which are OpenAI's."""

from typing import Any

from tokenwire_server.chat.conversation import Message, Part, TextPart

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def openai_message(message: Message, *, parts: bool, parsed_arguments: bool) -> dict[str, Any]:
    """Without `parts`, the content is one string, joined by line breaks as vLLM joins it."""
    content = _parts(message.content) if parts else "\n".join(message.texts)
    shaped: dict[str, Any] = {"role": message.role, "content": content}
    if message.name is not None:
        shaped["name"] = message.name
    if message.call_id is not None:
        shaped["tool_call_id"] = message.call_id
    if message.reasoning is not None:
        shaped |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    if message.calls:
        shaped["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if parsed_arguments else call.arguments_text,
                },
            }
            for call in message.calls
        ]
    return shaped


def _parts(content: str | list[Part]) -> list[dict[str, str]]:
    return [
        {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}
        for part in ([TextPart(content)] if isinstance(content, str) else content)
    ]
