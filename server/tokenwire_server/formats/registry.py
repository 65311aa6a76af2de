"""The formats of tool calls and reasoning, by the names that the operator's flags take."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tokenwire_server.formats.base import ToolFormat
from tokenwire_server.formats.hermes import HermesFormat
from tokenwire_server.formats.llama3_json import Llama3JsonFormat
from tokenwire_server.formats.mistral import MistralFormat
from tokenwire_server.formats.qwen3_xml import Qwen3XmlFormat
from tokenwire_server.formats.reasoning import ThinkingBlock
from tokenwire_server.tokenizers.base import Tokenizer

TOOL_FORMATS: dict[str, Callable[[Tokenizer], ToolFormat]] = {
    "mistral": MistralFormat,
    "hermes": HermesFormat,
    "qwen3_xml": Qwen3XmlFormat,
    "llama3_json": Llama3JsonFormat,
}
THINKING_MARKERS = {"think": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]")}
BORROWED = "vllm:"
# vLLM's other names for the same formats.
_VLLM_TOOL_NAMES = {
    "qwen3_json": "hermes",
    "qwen3_coder": "qwen3_xml",
    "llama4_json": "llama3_json",
}
_VLLM_THINKING_NAMES = dict.fromkeys(
    (
        *("deepseek_r1", "deepseek_v3", "glm45", "glm47", "holo2"),
        *("kimi_k2", "nemotron_v3", "qwen3", "step5"),
    ),
    "think",
)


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


def tool_format_name(given: str) -> str:
    return _own_name(given, TOOL_FORMATS, _VLLM_TOOL_NAMES)


def thinking_name(given: str) -> str:
    return _own_name(given, THINKING_MARKERS, _VLLM_THINKING_NAMES)


def _own_name(given: str, own: Collection[str], synonyms: Mapping[str, str]) -> str:
    """Ours if we read the format that was named. Any other is borrowed from vLLM."""
    if given in ("auto", "none", *own) or given.startswith(BORROWED):
        return given
    return synonyms.get(given, BORROWED + given)
