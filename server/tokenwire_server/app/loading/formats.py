"""Chooses how replies are read: as the template shows, unless a flag names a parser."""

import logging
from collections.abc import Collection
from dataclasses import replace

from tokenwire.v1.model_pb2 import Model
from tokenwire_server.app.loading import checks
from tokenwire_server.app.loading.vllm_setup import VllmSetup
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.probes import SampleRenderer
from tokenwire_server.formats import registry
from tokenwire_server.formats.description import describe
from tokenwire_server.formats.detection import Finding, detect
from tokenwire_server.formats.format import BorrowedCalls, BorrowedThinking, Format
from tokenwire_server.formats.syntax import Syntax
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


def load_format(
    settings: ServeSettings,
    renderer: Renderer | None,
    tokenizer: Tokenizer,
    end_ids: Collection[int],
    vllm: VllmSetup,
) -> tuple[Format, Model]:
    """The format, and the facts about it that GetModel gives."""
    if not renderer:
        return Format(Syntax(), tokenizer), Model()
    thinking, calls = _detect(settings, renderer, tokenizer, end_ids)
    name = registry.tool_format_name(settings.tool_call_parser)
    if why := renderer.missing.get(Capability.TOOLS):
        if name not in ("auto", "none"):
            log.warning("--tool-call-parser has no effect, and tools are refused: %s", why)
        calls = Finding(reason=why)
    elif name != "auto" and (name != calls.name or name == "none"):
        make = registry.TOOL_FORMATS.get(name)
        calls = Finding(name, make(tokenizer) if make else Syntax(), "--tool-call-parser says so")
    if (name := registry.thinking_name(settings.reasoning_parser)) not in ("auto", thinking.name):
        named = registry.THINKING_FORMATS.get(name, replace(thinking.syntax, thought=None))
        thinking = Finding(name, named, "--reasoning-parser says so")
    sections = calls.syntax if calls.syntax.wraps_sections else thinking.syntax
    syntax = replace(
        sections,
        thought=thinking.syntax.thought,
        padding=thinking.syntax.padding,
        thought_is_guessed=thinking.syntax.thought_is_guessed and name == "auto",
        calls=calls.syntax.calls,
        short_ids=calls.syntax.short_ids,
    )
    format = Format(syntax, tokenizer, *_borrowed(calls.name, thinking.name, tokenizer, vllm))
    log.info("Tool-call parser: %s (%s)", calls.name, calls.reason)
    log.info("Reasoning parser: %s (%s)", thinking.name, thinking.reason)
    return format, Model(
        tool_call_parser="" if calls.name == "none" else calls.name,
        tool_call_parser_reason=calls.reason,
        reasoning_parser="" if thinking.name == "none" else thinking.name,
        reasoning_parser_reason=thinking.reason,
        reply_syntax=describe(format.syntax),
    )


def _detect(
    settings: ServeSettings, renderer: Renderer, tokenizer: Tokenizer, end_ids: Collection[int]
) -> tuple[Finding, Finding]:
    defaults = checks.template_defaults(settings)

    def write(conversation: Conversation) -> str:
        """The operator's variables may change the syntax, but not a sample's reasoning effort."""
        variables = defaults
        if conversation.reasoning_effort:
            variables = {k: v for k, v in defaults.items() if k not in renderer.effort_variables}
        return renderer.write(replace(conversation, variables=variables))

    return detect(SampleRenderer(write, ""), renderer.source, tokenizer, end_ids)


def _borrowed(
    calls: str, thinking: str, tokenizer: Tokenizer, vllm: VllmSetup
) -> tuple[BorrowedCalls | None, BorrowedThinking | None]:
    calls_parser = calls.partition(registry.BORROWED)[2]
    thinking_parser = thinking.partition(registry.BORROWED)[2]
    if not calls_parser and not thinking_parser:
        return None, None
    theirs = vllm.tokenizer
    from tokenwire_server.formats.vllm import VllmCalls, VllmThinking

    return (
        VllmCalls(calls_parser, tokenizer, theirs) if calls_parser else None,
        VllmThinking(thinking_parser, tokenizer, theirs) if thinking_parser else None,
    )
