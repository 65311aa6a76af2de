"""The syntaxes that have names, as the operator's flags take them."""

from collections.abc import Callable, Collection, Mapping

from tokenwire_server.formats.common import HERMES, LLAMA3_JSON, QWEN3_XML, THINK
from tokenwire_server.formats.harmony import HARMONY
from tokenwire_server.formats.mistral import MISTRAL_THINKING, mistral_calls
from tokenwire_server.formats.syntax import Syntax
from tokenwire_server.tokenizers.base import Tokenizer

TOOL_FORMATS: dict[str, Callable[[Tokenizer], Syntax]] = {
    "mistral": mistral_calls,
    "harmony": lambda _: HARMONY,
    "hermes": lambda _: HERMES,
    "qwen3_xml": lambda _: QWEN3_XML,
    "llama3_json": lambda _: LLAMA3_JSON,
}
THINKING_FORMATS = {"think": THINK, "mistral": MISTRAL_THINKING, "harmony": HARMONY}
UNDERIVABLE = {"mistral", "harmony"}
"""The families whose models write something else than their templates do."""
DERIVED = "derived"
BORROWED = "vllm:"
# vLLM's other names for the same formats.
_VLLM_TOOL_NAMES = {
    "qwen3_json": "hermes",
    "qwen3_coder": "qwen3_xml",
    "llama4_json": "llama3_json",
    "openai": "harmony",
}
_VLLM_THINKING_NAMES = dict.fromkeys(
    (
        *("deepseek_r1", "deepseek_v3", "glm45", "glm47", "holo2"),
        *("kimi_k2", "nemotron_v3", "qwen3", "step5"),
    ),
    "think",
) | {"openai_gptoss": "harmony"}


def tool_format_name(given: str) -> str:
    return _canonical_name(given, TOOL_FORMATS, _VLLM_TOOL_NAMES)


def thinking_name(given: str) -> str:
    return _canonical_name(given, THINKING_FORMATS, _VLLM_THINKING_NAMES)


def _canonical_name(given: str, native: Collection[str], synonyms: Mapping[str, str]) -> str:
    """Our name for a format that we can read. Any other gets the prefix for vLLM's parsers."""
    if given in ("auto", "none", *native) or given.startswith(BORROWED):
        return given
    return synonyms.get(given, BORROWED + given)
