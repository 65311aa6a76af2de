"""Which of a tokenizer's tokens are control tokens, as opposed to text."""

from collections.abc import Iterable

from tokenwire_server.tokenizers.base import Tokenizer


def control_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """The special tokens, and the added ones that are neither a word nor white space."""
    markup = {
        spelling: token_id
        for spelling, token_id in tokenizer.added_tokens.items()
        if spelling.strip() and not spelling.strip().isalnum()
    }
    return {**markup, **tokenizer.special_tokens}


def control_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(control_tokens(tokenizer).values())


def template_controls(tokenizer: Tokenizer, literals: Iterable[str]) -> dict[str, int]:
    """Those that a caller's text must not yield: the special ones, and any that a template uses."""
    text = "\0".join(literals)
    return {
        spelling: token_id
        for spelling, token_id in control_tokens(tokenizer).items()
        if spelling in tokenizer.special_tokens or spelling in text
    }


def reply_controls(tokenizer: Tokenizer) -> dict[str, int]:
    """Those that can be markup in a reply. Words and short signs cannot, as prose has them too."""
    return {
        spelling: token_id
        for spelling, token_id in control_tokens(tokenizer).items()
        if len(spelling.strip()) > 2 and not spelling.isalnum()
    }


def is_never_text(tokenizer: Tokenizer, spelling: str) -> bool:
    """Whether a grammar's free text cannot yield this token. As in vLLM, </think> is one."""
    is_tag = spelling in tokenizer.added_tokens and spelling[0] + spelling[-1] == "<>"
    return is_tag or spelling in tokenizer.special_tokens
