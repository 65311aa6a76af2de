"""Loads everything that a served model is made of, cheapest checks first."""

import logging
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.conversation_pb2 import Message
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.model_pb2 import Model, TokenizerInfo
from tokenwire.v1.tokenizer_pb2 import TokenizeChatRequest
from tokenwire_server.app.loading import checks
from tokenwire_server.app.loading.engines import EngineInputs, choose_engine
from tokenwire_server.app.loading.formats import load_format
from tokenwire_server.app.loading.generation_config import (
    read_generation_config,
    suppressed_ids,
    warn_of_unapplied,
)
from tokenwire_server.app.loading.images import NoImagesError, load_placer
from tokenwire_server.app.loading.renderers import (
    describe_tokenizer,
    load_pair_renderer,
    load_renderer,
)
from tokenwire_server.app.loading.sources import find_sources
from tokenwire_server.app.loading.tasks import check_task, require_audio_extra
from tokenwire_server.app.loading.vllm_setup import VllmSetup, read_engine_flags
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.engines.vllm.launch.shared import EngineClientSlot
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.service import ServedModel
from tokenwire_server.service.requests.sampling import default_sampling, model_defaults
from tokenwire_server.service.tasks import GenerateTask
from tokenwire_server.service.tokenizer.tokenize import tokenize_chat
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource
from tokenwire_server.tokenizers.registry import load_tokenizer

log = logging.getLogger(__name__)


def load_model(
    settings: ServeSettings, engine_flags: list[str], slot: EngineClientSlot | None = None
) -> ServedModel:
    return _Loader(settings, engine_flags, slot).load()


class _Loader:
    def __init__(
        self, settings: ServeSettings, engine_flags: list[str], slot: EngineClientSlot | None
    ) -> None:
        self._settings = settings
        self._slot = slot
        self._engine, reason = choose_engine(settings.engine, bool(engine_flags or settings.lora))
        log.info("Engine: %s (%s)", self._engine.name, reason)
        flags = read_engine_flags(engine_flags)
        backend = checks.named_backend(settings)
        self._sources = find_sources(settings, backend, weights=bool(self._engine.load))
        self._generation_config = read_generation_config(
            settings.generation_config, self._sources.checkpoint
        )
        self._vllm = VllmSetup(settings, self._sources, flags)

    def load(self) -> ServedModel:
        settings, sources, found = self._settings, self._sources, self._sources.checkpoint
        tokenizer = self._load_tokenizer()
        renderer = load_renderer(settings, sources, tokenizer, self._vllm, self._engine)
        size = found.vocab_size or tokenizer.vocab_size
        stated = (*found.eos_token_ids, tokenizer.eos_token_id)
        eos_ids = frozenset(
            token_id for token_id in stated if token_id is not None and token_id < size
        )
        format, format_facts = load_format(settings, renderer, tokenizer, eos_ids, self._vllm)
        model = ServedModel(
            facts=Model(
                name=settings.names[0],
                other_names=settings.names[1:],
                server_version=version("tokenwire"),
                commit=found.commit,
                context_length=settings.stated_length or found.context_length,
                checkpoint_format=found.format,
                checkpoint_format_reason=found.reason,
                tokenizer=TokenizerInfo(
                    backend=sources.backend, backend_reason=sources.backend_reason
                ),
            ),
            tokenizer=tokenizer,
            renderer=renderer,
            eos_ids=eos_ids,
            suppressed_ids=suppressed_ids(self._generation_config),
            defaults=self._default_sampling(),
            format=format,
            template_defaults=checks.template_defaults(settings),
            tokenizer_config=describe_tokenizer(sources, tokenizer, renderer),
            clamp_max_tokens=settings.clamp_max_tokens,
            disabled=_disabled(settings, renderer),
        )
        model.facts.MergeFrom(format_facts)
        _check_template_defaults(model)
        if self._engine.load:
            require_audio_extra(found)
            inputs = EngineInputs(settings, found, tokenizer, model.eos_ids, self._vllm, self._slot)
            model = model.with_engine(engine := self._engine.load(inputs))
            if prompt := self._vllm.pair_prompt:
                model.pair_renderer = load_pair_renderer(settings, sources, tokenizer, prompt)
            if not isinstance(model.task, GenerateTask):
                check_task(settings, model.task)
            elif why := engine.missing.get(Capability.STRUCTURED_OUTPUT):
                log.warning("Structured output and forced tool calls are not served: %s", why)
        model = self._with_images(model)
        if why := model.missing.get(Capability.MARKER_PROTECTION):
            log.warning("Message text can forge control tokens: %s", why)
        model.description  # noqa: B018 (computed now, so that no call waits for it)
        if not model.engine or isinstance(model.task, GenerateTask):
            warn_of_unapplied(self._generation_config, model.defaults, model.context_length)
        return model

    def _with_images(self, model: ServedModel) -> ServedModel:
        found = self._sources.checkpoint
        engine = model.task.engine if isinstance(model.task, GenerateTask) else None
        if model.engine and not engine:
            return model
        try:
            placer = load_placer(self._settings, found, model.tokenizer, model.renderer, engine)
        except NoImagesError as why:
            if found.has_vision and not self._settings.text_only:
                log.warning("Images are not served: %s", why)
            return replace(model, disabled={**model.disabled, Capability.IMAGES: str(why)})
        log.info("Images are served")
        return replace(model, images=placer)

    def _load_tokenizer(self) -> Tokenizer:
        sources = self._sources
        size = sources.checkpoint.vocab_size
        source = TokenizerSource(
            sources.tokenizer_path, checks.tokenizer_options(self._settings), size
        )
        if sources.traits.loads_through_vllm:
            from tokenwire_server.tokenizers.backends.vllm import VllmSource

            source = VllmSource(source.path, source.options, size, self._vllm.model_config)
        tokenizer = load_tokenizer(sources.backend, source)
        if self._engine.load and size and tokenizer.vocab_size > size:
            log.warning(
                "The tokenizer has ids up to %d, but the model only up to %d. A prompt that holds "
                "a higher one will be refused.",
                tokenizer.vocab_size - 1,
                size - 1,
            )
        return tokenizer

    def _default_sampling(self) -> SamplingParams:
        values: dict[str, Any] = model_defaults(self._generation_config)
        try:
            return default_sampling(values | checks.operator_sampling(self._settings))
        except InvalidRequestError as error:
            raise StartupError(
                f"generation_config.json: {error}. Override it with --default-sampling."
            ) from None


def _disabled(settings: ServeSettings, renderer: Renderer | None) -> Missing:
    left_out = {Capability.CHAT, Capability.COMPLETIONS} - checks.endpoint_types(settings)
    disabled = dict.fromkeys(left_out, "--endpoint-types leaves it out")
    if Capability.CHAT in left_out and not renderer:  # The template was not even looked for.
        needing_template = (Capability.TOKENIZE_CHAT, Capability.TOOLS)
        disabled |= dict.fromkeys(needing_template, "--endpoint-types leaves out chat")
    return disabled


def _check_template_defaults(model: ServedModel) -> None:
    """A default that the renderer refuses would fail every chat."""
    if model.template_defaults:
        try:
            tokenize_chat(model, TokenizeChatRequest(messages=[Message(role="user", content="Hi")]))
        except InvalidRequestError as error:
            raise StartupError(
                f"--default-chat-template-kwargs cannot be used: {error.problem}."
            ) from None
