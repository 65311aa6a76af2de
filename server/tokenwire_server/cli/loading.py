"""Loads everything that a served model is made of, cheapest checks first."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.model_pb2 import Model, TokenizerInfo
from tokenwire_server import checkpoint, vllm_arguments
from tokenwire_server.chat.capability import Capability
from tokenwire_server.checkpoint import Format
from tokenwire_server.cli import checks
from tokenwire_server.cli.settings import ServeSettings
from tokenwire_server.cli.vllm_setup import VllmSetup
from tokenwire_server.engines.base import Generator
from tokenwire_server.formats import registry as parsers
from tokenwire_server.formats.detection import detect_thinking, detect_tool_format
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.prompts.jinja import JinjaRenderer
from tokenwire_server.service import ServedModel
from tokenwire_server.service.limits import LIMITS
from tokenwire_server.service.sampling import default_sampling, model_defaults
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource
from tokenwire_server.tokenizers.config import named_tokens, read_tokenizer_config
from tokenwire_server.tokenizers.registry import detect_backend, load_tokenizer

log = logging.getLogger(__name__)


def load_model(settings: ServeSettings, engine_flags: list[str]) -> ServedModel:
    return _Loader(settings, engine_flags).load()


class _Loader:
    def __init__(self, settings: ServeSettings, engine_flags: list[str]) -> None:
        self._settings = settings
        self._engine, reason = checks.choose_engine(settings, engine_flags)
        log.info("Engine: %s (%s)", self._engine, reason)
        self._flags = vllm_arguments.parse_flags(engine_flags)
        self._backend = checks.backend_name(settings)
        by_hand = self._backend not in ("auto", "vllm")
        self._checkpoint = found = checkpoint.resolve(
            settings.model,
            revision=settings.revision,
            format=None
            if settings.checkpoint_format == "auto"
            else Format(settings.checkpoint_format),
            weights=self._engine != "none",
            all_tokenizers=by_hand and not settings.tokenizer,
        )
        self._tokenizer_path = found.original if by_hand else found.folder
        if settings.tokenizer:
            self._tokenizer_path = checkpoint.resolve_tokenizer(settings.tokenizer)
        self._backend_reason = "--tokenizer-backend says so"
        if self._backend == "auto":
            prefer_mistral = found.format is Format.MISTRAL and not settings.tokenizer
            self._backend, self._backend_reason = detect_backend(
                self._tokenizer_path, prefer_mistral
            )
        log.info("Tokenizer backend: %s (%s)", self._backend, self._backend_reason)

    def load(self) -> ServedModel:
        settings, found = self._settings, self._checkpoint
        tokenizer = self._load_tokenizer()
        renderer = self._load_renderer(tokenizer)
        tool_parser, reasoning_parser = self._parser_names(renderer, tokenizer)
        endpoints = checks.endpoint_types(settings)
        eos_ids = {*found.eos_token_ids, tokenizer.eos_token_id} - {None}
        size = found.vocab_size or tokenizer.vocab_size
        model = ServedModel(
            facts=Model(
                name=settings.served_model_name or settings.model,
                context_length=self._context_length(),
                checkpoint_format=found.format,
                checkpoint_format_reason=found.reason,
                tokenizer=TokenizerInfo(backend=self._backend, backend_reason=self._backend_reason),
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
        model = replace(model, engine=self._load_engine(tokenizer, model.eos_ids))
        if why := model.missing.get(Capability.MARKER_PROTECTION):
            log.warning("Message text can forge control tokens: %s", why)
        model.description  # noqa: B018 (computed now, so that no call waits for it)
        return model

    @cached_property
    def _vllm(self) -> VllmSetup:
        return VllmSetup(
            self._settings, self._checkpoint, self._backend, self._tokenizer_path, self._flags
        )

    def _load_tokenizer(self) -> Tokenizer:
        size = self._checkpoint.vocab_size
        source = TokenizerSource(
            self._tokenizer_path, checks.tokenizer_options(self._settings), size
        )
        if self._backend == "vllm":
            from tokenwire_server.tokenizers.vllm import VllmSource

            source = VllmSource(source.path, source.options, size, self._vllm.model_config)
        tokenizer = load_tokenizer(self._backend, source)
        if self._engine != "none" and size and tokenizer.vocab_size > size:
            advice = "Drop --tokenizer" if self._settings.tokenizer else "Put the model's own there"
            raise StartupError(
                f"The {self._backend} tokenizer in {self._shown_path} has ids up to "
                f"{tokenizer.vocab_size - 1}, but {self._checkpoint.format.config_file} has a "
                f"vocab_size of {size}. {advice}, or only tokenize, with --engine none."
            )
        return tokenizer

    @property
    def _shown_path(self) -> Path:
        return self._tokenizer_path if self._settings.tokenizer else self._checkpoint.original

    def _load_renderer(self, tokenizer: Tokenizer) -> Renderer | None:
        settings = self._settings
        template = checkpoint.read_text(settings.chat_template) if settings.chat_template else None
        only_completions = (
            "chat" not in checks.endpoint_types(settings) and not settings.chat_template
        )
        renderer = None if only_completions else self._make_renderer(tokenizer, template)
        needs_chat = {
            "--endpoint-types": settings.endpoint_types and not only_completions,
            "--chat-template": settings.chat_template,
            "--tool-call-parser": settings.tool_call_parser not in ("auto", "none"),
            "--reasoning-parser": settings.reasoning_parser not in ("auto", "none"),
        }
        if not renderer:
            for flag in filter(needs_chat.get, needs_chat):
                raise StartupError(
                    f"{flag} asks for chat, but there is no chat template that the {self._backend} "
                    "backend can use. Give one with --chat-template, or use "
                    "--endpoint-types completions."
                )
            log.info("There is no chat template, so chat is not served")
        return renderer

    def _make_renderer(self, tokenizer: Tokenizer, template: str | None) -> Renderer | None:
        cache_bytes = self._settings.prompt_cache_mib << 20
        if self._backend == "vllm":
            return self._vllm.renderer(tokenizer, template)
        if self._backend == "mistral" and not template:
            from tokenwire_server.prompts.mistral import MistralRenderer

            if self._settings.no_marker_protection:
                raise StartupError(
                    "--no-marker-protection cannot apply: Mistral chats are never text."
                )
            return MistralRenderer(tokenizer, cache_bytes)  # type: ignore[arg-type]
        folder = (
            self._tokenizer_path if self._tokenizer_path.is_dir() else self._tokenizer_path.parent
        )
        sources = {"default": template} if template else {}
        # A model's template is written for its own special tokens, which these backends lack.
        if not sources and self._backend not in ("byte", "null"):
            sources = checkpoint.chat_templates(folder) or checkpoint.chat_templates(
                self._checkpoint.folder
            )
        if not sources:
            return None
        ids = {name: getattr(tokenizer, f"{name}_id") for name in ("bos_token", "eos_token")}
        if self._backend == "huggingface":
            ids = {name: self._checkpoint.setting(f"{name}_id") for name in ids}
        tokens = {
            name: tokenizer.spelling(i) for name, i in ids.items() if i in tokenizer.special_ids
        }
        config = read_tokenizer_config(folder) if self._backend not in ("byte", "mistral") else {}
        return JinjaRenderer(
            sources,
            tokenizer,
            {name: text for name, text in tokens.items() if name not in config}
            | named_tokens(config),
            protect_markers=not self._settings.no_marker_protection,
            max_length=LIMITS.max_request_bytes,
            cache_bytes=cache_bytes,
        )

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

    def _context_length(self) -> int | None:
        own, asked = self._checkpoint.context_length, self._settings.max_model_len
        if self._engine == "torch" and own and asked and asked > own:
            raise StartupError(
                f"--max-model-len is {asked}, but the model's context length is {own}."
            )
        if self._engine == "torch" and not (own or asked):
            raise StartupError(
                "config.json states no context length. Give one with --max-model-len."
            )
        return asked or own

    def _default_sampling(self) -> SamplingParams:
        values: dict[str, Any] = model_defaults(self._checkpoint.generation_config)
        try:
            return default_sampling(values | checks.operator_sampling(self._settings))
        except InvalidRequestError as error:
            raise StartupError(
                f"generation_config.json: {error}. Override it with --default-sampling."
            ) from None

    def _load_engine(self, tokenizer: Tokenizer, eos_ids: frozenset[int]) -> Generator | None:
        if self._engine == "vllm":
            return self._vllm.engine()
        if self._engine == "torch":
            from tokenwire_server.engines import torch

            weights = torch.load_model(self._checkpoint, self._settings.dtype)
            return torch.TorchEngine(weights, tokenizer, eos_ids, self._context_length() or 0)
        return None
