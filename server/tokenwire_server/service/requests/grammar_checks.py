"""Asks llguidance about a grammar, before an engine is given it."""

import hashlib
import threading
from typing import Any

from cachetools import LRUCache, cached

from tokenwire.errors import InvalidRequestError
from tokenwire_server.service.model import ServedModel

_MAX_GRAMMAR_LENGTH = 1 << 20  # One of this length can take ten seconds to compile.
_PREFILL_CHECKED = 4096
_LONGEST_PROBLEM = 1000  # An error shows less than this.


def begins(model: ServedModel, grammar: str, text: str) -> bool:
    """Whether the text begins what the grammar allows, or such JSON with other spacing."""
    from llguidance import LLMatcher

    vocabulary = _vocabulary(model)
    ids = vocabulary.tokenize_str(text[:_PREFILL_CHECKED])
    allowed = LLMatcher(vocabulary, grammar, log_level=0).validate_tokens(ids)
    is_open = sum(map(text.count, "{[")) > sum(map(text.count, "}]"))
    return allowed > 0 and (allowed == len(ids) or is_open)


def check_grammar(model: ServedModel, text: str, field: str) -> None:
    if len(text) > _MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(
            f"makes a grammar of {len(text)} characters, and the limit is {_MAX_GRAMMAR_LENGTH}",
            field=field,
            numbers={"value": len(text), "limit": _MAX_GRAMMAR_LENGTH},
        )
    if problem := _compile(text, _vocabulary(model)):
        raise InvalidRequestError(f"cannot be enforced: {problem}", field=field)


def _vocabulary(model: ServedModel) -> Any:
    from tokenwire_server.tokenizers.guidance import guidance_tokenizer

    return guidance_tokenizer(model.tokenizer, model.id_limit, model.eos_ids)


@cached(
    LRUCache(64),
    # By its digest, so that the cache keeps no caller's text.
    key=lambda text, vocabulary: (hashlib.sha256(text.encode()).digest(), vocabulary),
    lock=threading.Lock(),
)
def _compile(text: str, vocabulary: Any) -> str:
    from llguidance import LLMatcher

    problem = LLMatcher.validate_grammar(text, vocabulary)
    # The rest of llguidance's message quotes our wrapping of the grammar, not the caller's text.
    lines = [
        line.strip() for line in problem.splitlines() if " | " not in line and line.strip(" ^")
    ]
    return " ".join(lines).split("): ", 1)[-1][:_LONGEST_PROBLEM]
