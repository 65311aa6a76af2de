"""Harmony, the format of gpt-oss: a turn is several messages, each on a channel.

Its template cannot be followed alone. It names a call's recipient before the channel, where the
models mostly name it after, and it never writes the remarks that they make before a call.
"""

from tokenwire_server.formats.syntax import NAME, Calls, Delimiters, Syntax

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENT = f" to=functions.{NAME}"
_AS_THE_TEMPLATE = f"{_RECIPIENT}<|channel|>commentary json<|message|>"
_AS_THE_MODELS = f"<|channel|>commentary{_RECIPIENT} <|constrain|>json<|message|>"
_HEADS = [
    f"{address}{content_type}<|message|>"
    for content_type in (" <|constrain|>json", " json", " code", "")
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for address in (channel + _RECIPIENT, _RECIPIENT + channel, channel + _RECIPIENT + channel)
]

HARMONY = Syntax(
    thought=Delimiters("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    answer=Delimiters("<|channel|>final<|message|>", ""),
    preamble=Delimiters("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    other_answer_openers=("<|channel|>final <|constrain|>json<|message|>",),
    calls=tuple(
        Calls(head=head, inside_text=False, in_grammar=head in (_AS_THE_TEMPLATE, _AS_THE_MODELS))
        for head in _HEADS
    ),
)
