"""A syntax is accepted only if it reads back the turns that the template writes."""

import json
from collections.abc import Iterator

from tokenwire_server.chat.conversation import Message
from tokenwire_server.formats.deriving.samples import (
    MIXED,
    ONE,
    TEXT,
    THOUGHT,
    TOOLS,
    Samples,
    turn,
)
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.reading.literals import is_json
from tokenwire_server.formats.stages import Recorder

_TURNS = {
    "an answer": turn(TEXT),
    "a thought and an answer": turn(TEXT, thought=THOUGHT),
    "a call": turn("", ONE),
    "a call with values of every type": turn("", MIXED),
    "a call without arguments": turn("", {}),
    "two calls": turn("", ONE, ONE),
    "a thought and a call": turn("", ONE, thought=THOUGHT),
    "a text and a call": turn(TEXT, ONE),
}


def misread_turn(format: Format, samples: Samples, calls_only: bool = False) -> str | None:
    """Names the first turn that is not read back. `calls_only` overlooks what is around calls."""
    for description, message, read in _readings(format, samples):
        calls = [(call.name, "".join(call.arguments)) for call in read.calls if call.is_whole]
        parsed = [(name, json.loads(text)) for name, text in calls if is_json(text)]
        if parsed != [(call.name, call.arguments) for call in message.calls]:
            return description
        text, thought = "".join(read.texts).strip(), "".join(read.thoughts).strip()
        for syntax in format.syntax.calls[:1]:  # Its closer may end the turn without a stop id.
            text = text.removesuffix(syntax.closer.strip()) if syntax.text_follows else text
        content = "".join(message.texts)
        allowed = [(content, message.reasoning or "")]
        if message.calls:  # Some templates write the text beside a call as a thought.
            allowed.append(("", message.reasoning or content))
        if not calls_only and (text, thought) not in allowed:
            return description
    return None


def _readings(format: Format, samples: Samples) -> Iterator[tuple[str, Message, Recorder]]:
    block = format.syntax.thought
    for description, message in _TURNS.items():
        if (message.calls and not format.reads_calls) or (message.reasoning and not block):
            continue
        if (written := samples.written(message)) is None:
            continue
        prompt = samples.header
        if block and not message.reasoning and format.open_thought(written) is not None:
            continue  # The template takes the last message for the start of a thought.
        if block:  # A turn without a thought may start with the closer, which a prompt then has.
            before, closer, after = written.partition(block.closer)
            if closer and not before.strip():
                prompt, written = prompt + closer, after
        yield description, message, format.read_spelled(written, TOOLS, format.phase_after(prompt))
