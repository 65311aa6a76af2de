"""Finds out which of the registered formats a model uses, from what its own template writes."""

from collections.abc import Callable
from itertools import takewhile

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import PROBE_CALL, PROBE_TOOL, probe_question, probe_round
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.formats.registry import THINKING_MARKERS, TOOL_FORMATS
from tokenwire_server.tokenizers.base import Tokenizer


def detect_tool_format(render: Callable[[Conversation], Prompt], tokenizer: Tokenizer) -> str:
    """The first format whose parser reads back a call that the model's own template wrote."""
    try:
        prompt = render(probe_question()).ids
        # Some renderers refuse a conversation that ends on a call, so a result follows it.
        whole = render(probe_round(Message("assistant", "", calls=[PROBE_CALL]))).ids
    except InvalidRequestError:
        return "none"
    shared = sum(takewhile(bool, map(int.__eq__, prompt, whole)))
    for name, kind in TOOL_FORMATS.items():
        recorder = _CallRecorder()
        parser = kind(tokenizer).parser(recorder, [PROBE_TOOL])
        decoder = tokenizer.decoder(skip_special=True)
        for token_id in whole[shared:]:
            parser.feed(decoder.push(token_id), token_id)
        if recorder.calls == [[PROBE_CALL.name, PROBE_CALL.arguments_text.replace(" ", "")]]:
            return name
    return "none"


def detect_thinking(template: str, tokenizer: Tokenizer) -> str:
    for name, markers in THINKING_MARKERS.items():
        if any(marker in template for marker in markers):
            return name
    for name, (_, closer) in THINKING_MARKERS.items():
        if tokenizer.token_id(closer) is not None:
            return name
    return "none"


class _CallRecorder:
    """A sink that keeps each call's name and its arguments without spaces, and nothing else."""

    def __init__(self) -> None:
        self.calls: list[list[str]] = []

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        self.calls.append([name, ""])

    def arguments(self, text: str) -> None:
        if self.calls:
            self.calls[-1][1] += text.replace(" ", "")

    def feed(self, text: str, token_id: int | None = None) -> None: ...

    def reasoning(self, text: str) -> None: ...

    def finish(self) -> None: ...
