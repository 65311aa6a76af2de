"""Chooses a model's tool-call and reasoning parsers, by name or by what its template writes."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.chat.probes import PROBE_CALL, PROBE_TOOL
from tokenwire_server.output.reasoning import ThinkingBlock
from tokenwire_server.output.reply import Reply
from tokenwire_server.output.tools.base import ToolFormat
from tokenwire_server.output.tools.hermes import HermesFormat
from tokenwire_server.output.tools.llama3_json import Llama3JsonFormat
from tokenwire_server.output.tools.mistral import MistralFormat
from tokenwire_server.output.tools.qwen3_xml import Qwen3XmlFormat
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

TOOL_FORMATS: dict[str, Callable[[Tokenizer], ToolFormat]] = {
    "mistral": MistralFormat,
    "hermes": HermesFormat,
    "qwen3_xml": Qwen3XmlFormat,
    "llama3_json": Llama3JsonFormat,
}
THINKING_MARKERS = {"think": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]")}
BORROWED = "vllm:"


def detect_tool_format(renderer: Renderer, tokenizer: Tokenizer) -> str:
    """The first format whose parser reads back a call that the model's own template wrote."""
    question = Message("user", "Hi")
    result = Message(
        "tool", "Done", call_id=PROBE_CALL.id
    )  # Some renderers refuse to end on a call.
    answered = [question, Message("assistant", "", calls=[PROBE_CALL]), result]
    try:
        prompt = renderer.render(Conversation([question], [PROBE_TOOL])).ids
        whole = renderer.render(Conversation(answered, [PROBE_TOOL])).ids
    except InvalidRequestError:
        return "none"
    shared = sum(takewhile(bool, map(int.__eq__, prompt, whole)))
    for name, kind in TOOL_FORMATS.items():
        reply = Reply(None, str)
        parser = kind(tokenizer).parser(reply, [PROBE_TOOL])
        decoder = tokenizer.decoder(skip_special=True)
        for token_id in whole[shared:]:
            parser.feed(decoder.push(token_id), token_id)
        calls = [(call.name, call.arguments.replace(" ", "")) for call in reply.take(0, ()).calls]
        if calls == [(PROBE_CALL.name, PROBE_CALL.arguments_text.replace(" ", ""))]:
            return name
    return "none"


def detect_thinking(renderer: Renderer, tokenizer: Tokenizer) -> str:
    for name, markers in THINKING_MARKERS.items():
        if any(marker in renderer.source for marker in markers):
            return name
    for name, (_, closer) in THINKING_MARKERS.items():
        if tokenizer.token_id(closer) is not None:
            return name
    return "none"


def load_tool_format(
    name: str, tokenizer: Tokenizer, vllm_tokenizer: Callable[[], Any]
) -> ToolFormat | None:
    if name.startswith(BORROWED):
        borrowed = vllm_tokenizer()
        from tokenwire_server.output.vllm_parsers import VllmToolFormat

        return VllmToolFormat(name.removeprefix(BORROWED), tokenizer, borrowed)
    return None if name == "none" else TOOL_FORMATS[name](tokenizer)


def load_thinking(
    name: str, tokenizer: Tokenizer, vllm_tokenizer: Callable[[], Any]
) -> ThinkingBlock | None:
    if name.startswith(BORROWED):
        borrowed = vllm_tokenizer()
        from tokenwire_server.output.vllm_parsers import VllmThinkingBlock

        return VllmThinkingBlock(name.removeprefix(BORROWED), tokenizer, borrowed)
    if name == "none":
        return None
    return ThinkingBlock(tokenizer, *THINKING_MARKERS[name], padded=name == "think")


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    for flag, name, known in (
        ("--tool-call-parser", tool_call_parser, TOOL_FORMATS),
        ("--reasoning-parser", reasoning_parser, THINKING_MARKERS),
    ):
        if name not in ("auto", "none", *known) and not name.startswith(BORROWED):
            raise StartupError(
                f"{flag} must be auto, none, {', '.join(known)}, or one of vLLM's parsers, "
                f"as in {flag} {BORROWED}{name}."
            )
