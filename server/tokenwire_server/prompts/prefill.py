"""Renders a conversation whose last message opens a thought for the model to go on with.

Many templates put a thought of their own, empty or open, before an assistant's text. The prompt
would then have two.
"""

from dataclasses import replace

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.stages import Phase
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.prompts.reuse import build_prompt
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import decode

_HEADER_TOKENS = 64


def build_continued_prompt(
    conversation: Conversation, renderer: Renderer, tokenizer: Tokenizer, format: Format
) -> Prompt:
    prompt = build_prompt(conversation, renderer, tokenizer)
    *earlier, last = conversation.messages
    text, block = "\n".join(last.texts), format.syntax.thought
    if not block or not earlier or (thought := format.open_thought(text)) is None:
        return prompt
    tail = prompt.ids[-len(text.encode()) - _HEADER_TOKENS :]
    before = decode(tokenizer.decoder(skip_special=False), tail).rpartition(text.strip())[0]
    if format.phase_after(before) not in (Phase.THINKING, Phase.THOUGHT):
        return prompt
    asking = replace(
        conversation, messages=earlier, continue_final=False, add_generation_prompt=True
    )
    prompt = build_prompt(asking, renderer, tokenizer)
    segments: list[str | int] = []
    match format.start(prompt.ids, "", ()).phase:
        case Phase.THINKING:
            thought = thought.lstrip(format.syntax.padding)
        case Phase.UNDECIDED:
            parts = format.markers.split(block.opener)
            segments += [tokenizer.special_tokens.get(part, part) for part in parts]
        case _:
            raise UnsupportedError(
                "the last message opens a thought, but the chat template has thinking turned off",
                field="template_options.continue_final_message",
            )
    segments = [own for own in (*segments, thought) if own != ""]
    return replace(prompt, ids=[*prompt.ids, *tokenizer.encode_segments(segments, frozenset())])
