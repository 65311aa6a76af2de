"""Renders a conversation whose last message opens a thought for the model to go on with.

Many templates put a thought of their own, or an answer's header, before an assistant's text. The
prompt would then have two openers.
"""

from contextlib import suppress
from dataclasses import replace

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.stages import Phase
from tokenwire_server.prompts.builder import PromptBuilder
from tokenwire_server.tokenizers.decoding import decode

_HEADER_TOKENS = 64


def build_continued_prompt(
    conversation: Conversation, builder: PromptBuilder, with_spans: bool
) -> Prompt:
    tokenizer, format = builder.tokenizer, builder.format
    *earlier, last = conversation.messages
    text, block = "\n".join(last.texts), format.syntax.thought
    if not block or not earlier or (thought := format.open_thought(text)) is None:
        return builder.build(conversation, with_spans)
    with suppress(InvalidRequestError):  # Some templates cut a thought out of the text.
        prompt = builder.build(conversation, with_spans)
        tail = prompt.ids[-len(text.encode()) - _HEADER_TOKENS :]
        before = decode(tokenizer.decoder(skip_special=False), tail).rpartition(text.strip())[0]
        if format.phase_after(before) is Phase.UNDECIDED:
            return prompt
    asking = replace(
        conversation, messages=earlier, continue_final=False, add_generation_prompt=True
    )
    prompt = builder.build(asking, with_spans)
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
    ids = [*prompt.ids, *tokenizer.encode_segments(segments, frozenset())]
    if with_spans:
        begun = range(len(prompt.ids), len(ids))
        prompt.sampled = [*prompt.sampled, begun]
        prompt.message_spans = [*prompt.message_spans, begun]
    reencoded = [*prompt.reencoded, *([len(earlier)] if last.token_ids else [])]
    return replace(prompt, ids=ids, reencoded=reencoded)
