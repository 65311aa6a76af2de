"""Makes one message of several."""

from collections.abc import Sequence
from dataclasses import replace

from tokenwire_server.chat.conversation import Message, Part, TextPart

_GAP = "\n\n"


def joined(messages: Sequence[Message], like: Message) -> Message:
    """Their contents in order, with blank lines between. The role and the name are `like`'s.

    Only the last of the messages may have calls.
    """
    last = messages[-1]
    reasoning = _GAP.join(message.reasoning for message in messages if message.reasoning)
    return replace(
        like,
        content=_content(messages),
        calls=last.calls,
        calls_writer=last.calls_writer,
        reasoning=reasoning or None,
        origins=tuple(origin for message in messages for origin in message.origins),
    )


def _content(messages: Sequence[Message]) -> str | list[Part]:
    parts: list[Part] = []
    texts: list[str] = []  # Those since the last message with an image.
    for message in messages:
        if isinstance(message.content, list) and message.images:
            if before := _GAP.join(texts):
                parts.append(TextPart(before + _GAP))
            parts += message.content
            texts = [""]
        elif text := "\n".join(message.texts):
            texts.append(text)
    rest = _GAP.join(texts)
    return [*parts, *([TextPart(rest)] if rest else [])] if parts else rest
