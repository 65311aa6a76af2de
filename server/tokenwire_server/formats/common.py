"""Syntaxes that many families share, for an operator to name where a template shows none.

Each also lists variants that its models write, which no template can show.
"""

from dataclasses import replace

from tokenwire_server.formats.syntax import (
    ARGUMENTS,
    JSON_TYPES,
    KEY,
    NAME,
    Argument,
    ArgumentList,
    Calls,
    Delimiters,
    Record,
    Syntax,
)


def record(arguments_key: str = "arguments") -> Record:
    return Record(f'{{"name": "{NAME}", "{arguments_key}": {ARGUMENTS}}}', "name", arguments_key)


JSON_ARRAY = Calls(opener="[", body=record(), separator=", ", closer="]", inside_text=False)
"""How calls are forced from a model whose own format has no grammar."""

THINK = Syntax(thought=Delimiters("<think>", "</think>"), padding="\n")

HERMES = Syntax(
    calls=(Calls(head="<tool_call>\n", body=record(), tail="\n</tool_call>", separator="\n"),)
)

QWEN3_XML = Syntax(
    calls=(
        Calls(
            head=f"<tool_call>\n<function={NAME}>\n",
            body=ArgumentList((Argument(JSON_TYPES, f"<parameter={KEY}>\n", "\n</parameter>\n"),)),
            tail="</function>\n</tool_call>",
            separator="\n",
        ),
    )
)

_BARE = Calls(body=record("parameters"), inside_text=False)
LLAMA3_JSON = Syntax(calls=(_BARE, replace(_BARE, opener="<|python_tag|>", must_be_offered=True)))
