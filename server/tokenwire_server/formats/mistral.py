"""Mistral's tokenizers have no template, and their history has ids that models do not write."""

from dataclasses import replace

from tokenwire_server.formats.common import record
from tokenwire_server.formats.syntax import ID, NAME, Calls, Delimiters, Syntax
from tokenwire_server.tokenizers.base import Tokenizer

MISTRAL_THINKING = Syntax(thought=Delimiters("[THINK]", "[/THINK]"))
_ARRAY = Calls(opener="[TOOL_CALLS][", body=record(), separator=", ", closer="]")
_NAMED = Calls(head=f"[TOOL_CALLS]{NAME}[ARGS]", separator="")


def mistral_calls(tokenizer: Tokenizer) -> Syntax:
    """Every version's calls are read. The grammar has an array until version 7, and then names."""
    version = getattr(tokenizer, "version", 11 if tokenizer.token_id("[ARGS]") else 3)
    with_id = f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}"
    variants = (f"{with_id}[ARGS]", with_id, f"[TOOL_CALLS]{NAME}")
    calls = (
        replace(_ARRAY, in_grammar=version < 11),
        replace(_ARRAY, opener="[TOOL_CALLS] [", in_grammar=version < 11),
        replace(_NAMED, in_grammar=version >= 11),
        *(replace(_NAMED, head=head, in_grammar=False) for head in variants),
    )
    return Syntax(calls=calls, short_ids=True)
