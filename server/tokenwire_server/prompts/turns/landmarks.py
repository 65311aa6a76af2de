"""Finds the texts of user, tool and system messages in a prompt, however it was rendered.

The conversation is rendered again with a landmark at each end of those texts. Control tokens pair
the two renderings up, so a template may escape, move or join the texts.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from os.path import commonprefix

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Message, Part, TextPart
from tokenwire_server.prompts.turns.spelling import CONTROL


def find_texts(
    conversation: Conversation, prompt: bytes, spell: Callable[[Conversation], bytes]
) -> dict[int, range] | None:
    """The offsets of each text that is shown, by its message's index.

    None if the landmarks changed the prompt's control tokens, or did not survive.
    """
    word = "TOKENWIRE"
    while word.encode() in prompt:
        word = f"TOKENWIRE{secrets.token_hex(8)}X"
    messages = [
        _marked(message, f"{word}{index}A", f"{word}{index}Z") if _needs_marks(message) else message
        for index, message in enumerate(conversation.messages)
    ]
    try:
        marked = CONTROL.split(spell(replace(conversation, messages=messages)))
    except InvalidRequestError:
        return None
    sections = CONTROL.split(prompt)
    if marked[1::2] != sections[1::2]:
        return None
    landmark = re.compile(word.encode() + rb"(\d+[AZ])")
    offsets: dict[bytes, int] = {}
    position = 0
    for section, marked_section in zip(sections, marked, strict=True):
        if section != marked_section:
            for name, offset in _landmarks_in(section, landmark.split(marked_section)):
                offsets.setdefault(name, position + offset)
        position += len(section)
    texts = {
        index: range(offsets[start], max(offsets[start], offsets[end]))
        for index in range(len(messages))
        if (start := b"%dA" % index) in offsets and (end := b"%dZ" % index) in offsets
    }
    return texts if texts or not any(map(_needs_marks, conversation.messages)) else None


def _landmarks_in(section: bytes, parts: list[bytes]) -> Iterator[tuple[bytes, int]]:
    """`parts` has texts and landmarks in turn. Where the texts differ, the ends are matched."""
    bare = b"".join(parts[::2])
    head = len(section) if bare == section else len(commonprefix([bare, section]))  # noqa: RUF071
    offset = 0
    for text, name in zip(parts[::2], parts[1::2], strict=False):
        offset += len(text)
        from_the_end = max(head, len(section) - (len(bare) - offset))
        if offset <= head:
            yield name, offset
        else:
            yield name, head if name.endswith(b"A") and text is parts[0] else from_the_end


def _needs_marks(message: Message) -> bool:
    """Many templates leave out an empty system message, but would show a marked one."""
    return message.role in ("user", "tool") or (message.role != "assistant" and any(message.texts))


def _marked(message: Message, opener: str, closer: str) -> Message:
    """The landmarks go inside the white space at the ends, which a template may trim."""
    content = message.content
    parts: list[Part] = [TextPart(content)] if isinstance(content, str) else list(content)
    texts = {n: part.text for n, part in enumerate(parts) if isinstance(part, TextPart)}
    texts = {n: text for n, text in texts.items() if text.strip()} or texts
    if not texts:
        return replace(message, content=[*parts, TextPart(opener + closer)])
    first, last = min(texts), max(texts)
    lead = len(texts[first]) - len(texts[first].lstrip())
    texts[first] = texts[first][:lead] + opener + texts[first][lead:]
    core = texts[last].rstrip()
    texts[last] = core + closer + texts[last][len(core) :]
    parts[first], parts[last] = TextPart(texts[first]), TextPart(texts[last])
    return replace(message, content=texts[0] if isinstance(content, str) else parts)
