"""Requests that must be refused, on any model, and the field that each refusal must name."""

from tests.support.examples import PING, assistant, call, result, user
from tests.support.server import CHAT, COMPLETIONS, HI

NO_SUCH_ID = 9_999_999


def _schema(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def _nested(depth):
    return {"a": _nested(depth - 1)} if depth else 1


_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}

# name: (options, the field over gRPC, the field over REST if it differs)
_CHATS = {
    "no messages": ({"messages": []}, "messages"),
    "unknown role": ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    "huge role": ({"messages": [{"role": "r" * 40_000, "content": "Hi"}]}, "messages[0].role"),
    "no content": ({"messages": [{"role": "user"}]}, "messages[0].content"),
    "numeric content": ({"messages": [user(7)]}, "messages[0].content"),
    "image": ({"messages": [user([_IMAGE])]}, "messages[0].parts[0]", "messages[0].content[0]"),
    "weight": ({"messages": [user("Hi") | {"weight": 2}]}, "messages[0].weight"),
    "30,000 messages": ({"messages": [result("k")] * 30_000}, "messages"),
    "prompt too long": ({"messages": [user("fog " * 20_000)]}, "messages"),
    "half an emoji in arguments": (
        {"messages": [*HI, assistant("", call("f", '{"a": "\\ud83e"}')), result("ok")]},
        "messages[1].tool_calls[0].arguments",
        "messages[1].tool_calls[0].function.arguments",
    ),
    "2,000 tools": ({"tools": [PING] * 2000}, "tools"),
    "forced call without tools": ({"tool_choice": "required"}, "tool_choice"),
    "deep kwargs": (
        {"chat_template_kwargs": _nested(100)},
        "template_options.kwargs",
        "chat_template_kwargs",
    ),
    "continuing a user": (
        {"continue_final_message": True},
        "template_options.continue_final_message",
        "continue_final_message",
    ),
    "many logprobs": (
        {"logprobs": True, "top_logprobs": 100_000},
        "sampling.logprobs",
        "top_logprobs",
    ),
    "huge seed": ({"seed": 2**70}, "seed"),
    "wordy max_tokens": ({"max_tokens": "one"}, "max_tokens"),
    "slash in salt": ({"cache_salt": "a/b"}, "cache_salt"),
    "bad schema type": (
        _schema({"type": "strnig"}),
        "output_format.json_schema",
        "response_format",
    ),
    "dangling ref": (
        _schema({"$ref": "#/$defs/x"}),
        "output_format.json_schema",
        "response_format",
    ),
    **{
        f"bad {kind}": (
            {"structured_outputs": {kind: text}},
            f"output_format.{kind}",
            "structured_outputs",
        )
        for kind, text in (("regex", "(a"), ("grammar", "start: missing"), ("choice", []))
    },
    **{
        f"{name} {str(value)[:12]}": ({name: value}, f"sampling.{name}{index}", name + index)
        for name, value, index in (
            ("temperature", -1, ""),
            ("top_p", 2, ""),
            ("top_p", 0, ""),
            ("top_k", -2, ""),
            ("min_p", 1.5, ""),
            ("presence_penalty", 3, ""),
            ("repetition_penalty", 0, ""),
            ("max_tokens", -1, ""),
            ("max_tokens", 0, ""),
            ("max_tokens", 10**6, ""),
            ("min_tokens", 2, ""),
            ("n", 0, ""),
            ("n", 50_000, ""),
            ("stop", [""], "[0]"),
            ("stop", [f"s{number}" for number in range(20_000)], ""),
            ("stop_token_ids", list(range(200)), ""),
            ("allowed_token_ids", list(range(2000)), ""),
            ("logit_bias", dict.fromkeys(range(2000), 1), ""),
            ("logit_bias", {5: 101}, "[5]"),
            *(("logit_bias", {bad: 1}, "") for bad in (-1, NO_SUCH_ID)),
            *(("stop_token_ids", [5, bad], "[1]") for bad in (-1, NO_SUCH_ID)),
            *(("allowed_token_ids", [6, bad], "[1]") for bad in (-1, NO_SUCH_ID)),
        )
    },
    "id beyond 32 bits": ({"stop_token_ids": [2**40]}, "stop_token_ids[0]"),
    "unknown id in a turn": (
        {"messages": [*HI, assistant("a", token_ids=[NO_SUCH_ID]), *HI]},
        "messages[1].token_ids[0]",
    ),
}
_COMPLETIONS = {
    "no prompts": ({"prompt": []}, "prompts", "prompt"),
    "unknown prompt id": ({"prompt": [5, NO_SUCH_ID]}, "prompts[0].token_ids[1]", "prompt[1]"),
    "negative prompt id": ({"prompt": [[5], [-1]]}, "prompts[1].token_ids[0]", "prompt[1][0]"),
    "long completion prompt": ({"prompt": "fog " * 20_000}, "prompts[0]", "prompt"),
}
CASES = {
    name: (path, base | options, fields[0], fields[-1])
    for path, base, cases in (
        (CHAT, {"messages": HI, "max_tokens": 1}, _CHATS),
        (COMPLETIONS, {"max_tokens": 1}, _COMPLETIONS),
    )
    for name, (options, *fields) in cases.items()
}


def send(client, path, options):
    """The same request through the Python client."""
    options = dict(options)
    if path == CHAT:
        return client.chat(options.pop("messages"), **options)
    return client.complete(options.pop("prompt"), **options)
