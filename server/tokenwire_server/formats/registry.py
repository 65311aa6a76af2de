"""The formats of tool calls and reasoning, by the names that the operator's flags take."""

from collections.abc import Callable
from typing import Any

from tokenwire_server.formats.base import ToolFormat
from tokenwire_server.formats.hermes import HermesFormat
from tokenwire_server.formats.llama3_json import Llama3JsonFormat
from tokenwire_server.formats.mistral import MistralFormat
from tokenwire_server.formats.qwen3_xml import Qwen3XmlFormat
from tokenwire_server.formats.reasoning import ThinkingBlock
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


def load_tool_format(
    name: str, tokenizer: Tokenizer, vllm_tokenizer: Callable[[], Any]
) -> ToolFormat | None:
    if name.startswith(BORROWED):
        borrowed = vllm_tokenizer()
        from tokenwire_server.formats.vllm import VllmToolFormat

        return VllmToolFormat(name.removeprefix(BORROWED), tokenizer, borrowed)
    return None if name == "none" else TOOL_FORMATS[name](tokenizer)


def load_thinking(
    name: str, tokenizer: Tokenizer, vllm_tokenizer: Callable[[], Any]
) -> ThinkingBlock | None:
    if name.startswith(BORROWED):
        borrowed = vllm_tokenizer()
        from tokenwire_server.formats.vllm import VllmThinkingBlock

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
