"""One question with one tool, as each HTTP API asks it."""

import json

from tests.support.examples import PAY
from tests.support.server import CHAT, HI, MESSAGES, RESPONSES

FUNCTION, ARGUMENTS = PAY["function"], {"zone": "Zürich", "amount": 5}


CALLING = f"<tool_call>\n{json.dumps({'name': 'pay', 'arguments': ARGUMENTS})}\n</tool_call>"


ASK = {
    CHAT: {"messages": HI, "tools": [PAY]},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "messages": HI,
        "max_tokens": 500,
        "tools": [
            {
                "name": "pay",
                "description": FUNCTION["description"],
                "input_schema": FUNCTION["parameters"],
            }
        ],
    },
}


def ask(server, path, **fields):
    return server.post(path, **ASK[path] | fields)


def ignored(response):
    return set(filter(None, response.headers.get("x-tokenwire-ignored", "").split(", ")))


def text_block(text, kind="text"):
    return {"type": kind, "text": text}
