"""Tools, conversations and texts that many tests share."""

import json

from hypothesis import strategies as st


def tool(name, description="Does it.", strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def call(name, arguments, id="call00001"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **more):
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def result(content, id="call00001"):
    return {"role": "tool", "tool_call_id": id, "content": content}


# Keys out of alphabetical order, and text that an HTML-safe JSON filter would escape.
PAY = tool(
    "pay",
    "café <5 & it's open",
    zone={"type": "string", "description": "Where."},
    amount={"type": "integer", "description": "How much."},
)
NOTE = tool("note", s={"type": "string", "description": "A text."})
PING = tool("ping")
TOOL_ROUND = [
    user("Pay in Zürich."),
    assistant("", call("pay", {"zone": "Zürich", "amount": 5})),
    result("paid"),
]

TEXTS = [
    "",
    " ",
    "Hello, world!",
    "iPhone's pH  is 12345 北京abc",
    "x =   10",
    "    indented\tcode\r\n\n\n  return {'a': [1.5]}  ",
    "naïve cafe\u0301 ﬁ Привет مرحبا",
    "𠮷🦩 👩‍👩‍👧 \u00a0\u200b",
]
_FRAGMENTS = [*TEXTS, *" \n\t<>|[]/'\"\\", "  ", "\n\n", "123", "'s", "'LL", "é", "🦩", "the"]
texts = st.lists(st.sampled_from(_FRAGMENTS) | st.text(max_size=6), max_size=8).map("".join)


def mutate(value, data, replacements):
    """A copy of JSON data in which one part, at any depth, is drawn from `replacements`."""
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 4)):
        key = data.draw(
            st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
        )
        changed = value.copy()
        changed[key] = mutate(value[key], data, replacements)
        return changed
    return data.draw(replacements)
