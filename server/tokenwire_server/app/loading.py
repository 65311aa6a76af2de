"""Loads everything that a served model is made of, cheapest checks first."""

import logging
from dataclasses import replace
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.model_pb2 import Model, TokenizerInfo
from tokenwire_server.app import checks
from tokenwire_server.app.engines import EngineInputs, choose_engine
from tokenwire_server.app.renderers import load_renderer
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.app.sources import find_sources
from tokenwire_server.app.vllm_setup import VllmSetup
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.vllm import arguments as vllm_arguments
from tokenwire_server.formats import registry as parsers
from tokenwire_server.formats.detection import detect_thinking, detect_tool_format
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.service import ServedModel
from tokenwire_server.service.sampling import default_sampling, model_defaults
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource
from tokenwire_server.tokenizers.registry import load_tokenizer

log = logging.getLogger(__name__)


def load_model(settings: ServeSettings, engine_flags: list[str]) -> ServedModel:
    return _Loader(settings, engine_flags).load()


class _Loader:
    def __init__(self, settings: ServeSettings, engine_flags: list[str]) -> None:
        self._settings = settings
        self._engine, reason = choose_engine(settings.engine, bool(engine_flags))
        log.info("Engine: %s (%s)", self._engine.name, reason)
        flags = vllm_arguments.parse_flags(engine_flags)
        backend = checks.named_backend(settings)
        self._sources = find_sources(settings, backend, weights=bool(self._engine.load))
        self._vllm = VllmSetup(settings, self._sources, flags)

    def load(self) -> ServedModel:
        settings, sources, found = self._settings, self._sources, self._sources.checkpoint
        tokenizer = self._load_tokenizer()
        renderer = load_renderer(settings, sources, tokenizer, self._vllm)
        tool_parser, reasoning_parser = self._parser_names(renderer, tokenizer)
        endpoints = checks.endpoint_types(settings)
        eos_ids = {*found.eos_token_ids, tokenizer.eos_token_id} - {None}
        size = found.vocab_size or tokenizer.vocab_size
        model = ServedModel(
            facts=Model(
                name=settings.served_model_name or settings.model,
                context_length=settings.max_model_len or found.context_length,
                checkpoint_format=found.format,
                checkpoint_format_reason=found.reason,
                tokenizer=TokenizerInfo(
                    backend=sources.backend, backend_reason=sources.backend_reason
                ),
                tool_call_parser="" if tool_parser == "none" else tool_parser,
                reasoning_parser="" if reasoning_parser == "none" else reasoning_parser,
            ),
            tokenizer=tokenizer,
            renderer=renderer,
            engine=None,
            eos_ids=frozenset(i for i in eos_ids if i is not None and i < size),
            defaults=self._default_sampling(),
            tool_format=parsers.load_tool_format(
                tool_parser, tokenizer, lambda: self._vllm.tokenizer
            ),
            thinking=parsers.load_thinking(
                reasoning_parser, tokenizer, lambda: self._vllm.tokenizer
            ),
            clamp_max_tokens=settings.clamp_max_tokens,
            disabled=dict.fromkeys(
                {Capability.CHAT, Capability.COMPLETIONS} - endpoints,
                "--endpoint-types leaves it out",
            ),
        )
        if self._engine.load:
            inputs = EngineInputs(settings, found, tokenizer, model.eos_ids, self._vllm)
            model = replace(model, engine=self._engine.load(inputs))
        if why := model.missing.get(Capability.MARKER_PROTECTION):
            log.warning("Message text can forge control tokens: %s", why)
        model.description  # noqa: B018 (computed now, so that no call waits for it)
        return model

    def _load_tokenizer(self) -> Tokenizer:
        sources = self._sources
        size = sources.checkpoint.vocab_size
        source = TokenizerSource(
            sources.tokenizer_path, checks.tokenizer_options(self._settings), size
        )
        if sources.traits.loads_through_vllm:
            from tokenwire_server.tokenizers.vllm import VllmSource

            source = VllmSource(source.path, source.options, size, self._vllm.model_config)
        tokenizer = load_tokenizer(sources.backend, source)
        if self._engine.load and size and tokenizer.vocab_size > size:
            path = (
                sources.tokenizer_path if self._settings.tokenizer else sources.checkpoint.original
            )
            advice = "Drop --tokenizer" if self._settings.tokenizer else "Put the model's own there"
            raise StartupError(
                f"The {sources.backend} tokenizer in {path} has ids up to "
                f"{tokenizer.vocab_size - 1}, but {sources.checkpoint.format.config_file} has a "
                f"vocab_size of {size}. {advice}, or only tokenize, with --engine none."
            )
        return tokenizer

    def _parser_names(self, renderer: Renderer | None, tokenizer: Tokenizer) -> tuple[str, str]:
        if not renderer:
            return "none", "none"
        tools, reasoning = self._settings.tool_call_parser, self._settings.reasoning_parser
        if why := renderer.missing.get(Capability.TOOLS):
            if tools not in ("auto", "none"):
                raise StartupError(
                    f"--tool-call-parser is of no use: {why}. Give a --chat-template that does."
                )
            tools = "none"
        tools = detect_tool_format(renderer.render, tokenizer) if tools == "auto" else tools
        reasoning = (
            detect_thinking(renderer.source, tokenizer) if reasoning == "auto" else reasoning
        )
        log.info("Tool-call parser: %s. Reasoning parser: %s", tools, reasoning)
        return tools, reasoning

    def _default_sampling(self) -> SamplingParams:
        values: dict[str, Any] = model_defaults(self._sources.checkpoint.generation_config)
        try:
            return default_sampling(values | checks.operator_sampling(self._settings))
        except InvalidRequestError as error:
            raise StartupError(
                f"generation_config.json: {error}. Override it with --default-sampling."
            ) from None
