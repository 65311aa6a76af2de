"""Learns the syntax of calls from a template that describes it to the model, but writes none."""

import re
from dataclasses import replace

from tokenwire_server.formats.common import QWEN3_XML, record
from tokenwire_server.formats.syntax import Calls, Syntax

_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_JSON_EXAMPLE = re.compile(
    rf"""(?P<opener>(?:{_MARKER})\s*)(?P<array>\[?)
    \{{\s*"name"\s*:[^\n]*?"(?P<key>arguments|parameters)"\s*:[^\n]*?\}}(?:,\ ?\.\.\.)?\]?
    (?P<closer>\s*(?:{_MARKER}))""",
    re.VERBOSE,
)
_XML_EXAMPLE = re.compile(r"<tool_call>\s*<function=[^>\n]+>\s*<parameter=")


def described_calls(prompt: str, tool_name: str) -> Syntax | None:
    """`prompt` offers the tool `tool_name`, whose own declaration may look like a call."""
    if _XML_EXAMPLE.search(prompt):
        return QWEN3_XML
    for found in _JSON_EXAMPLE.finditer(prompt):
        if tool_name in found[0]:
            continue
        calls = Calls(body=record(found["key"]))
        opener, closer = found["opener"], found["closer"]
        if found["array"]:
            calls = replace(calls, opener=f"{opener}[", separator=", ", closer=f"]{closer}")
        else:
            calls = replace(calls, head=opener, separator="\n", tail=closer)
        return Syntax(calls=(calls,))
    return None
