"""Refuses a prompt that is far too long, after tokenizing only as much as shows it.

Nothing is estimated from a text's length, so no prompt that fits is refused. One that is a little
too long is still tokenized whole, so that its error can give the exact count.
"""

from tokenwire.errors import ContextLengthError
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.slicing import SLICE, text_slices
from tokenwire_server.work import charge

_CHARACTERS_PER_TOKEN = 16  # Few texts have more. A shorter one is cheap to tokenize whole.
_COPIES = 20  # Bytes to reserve for each character of a long text, once it may fit.


def probably_exceeds_context(characters: int, context_length: int | None) -> bool:
    return bool(
        context_length and characters > max(context_length * _CHARACTERS_PER_TOKEN, 2 * SLICE)
    )


def check_fits(tokenizer: Tokenizer, text: str, context_length: int | None) -> None:
    """Spelled control tokens count as one, which is the least that they can take."""
    if probably_exceeds_context(len(text), context_length):
        count = 0
        for part in text_slices(tokenizer, text, parse_special=True):
            check_count(count := count + len(part.ids), context_length)
        charge(len(text) * _COPIES)


def check_count(count: int, context_length: int | None) -> None:
    """`count` is that of the prompt's tokens so far."""
    if context_length and count > max(2 * context_length, SLICE):
        raise ContextLengthError(
            f"this model's maximum context length is {context_length} tokens, and the prompt has "
            f"{count} or more, which leaves no room for output",
            numbers={"prompt_tokens": count, "context_length": context_length},
        )
