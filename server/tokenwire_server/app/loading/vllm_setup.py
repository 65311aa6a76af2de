"""Translates the settings into the plain values that `engines.vllm` is set up with."""

import logging
from collections.abc import Sequence
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.app.loading.generation_config import read_generation_config, suppressed_ids
from tokenwire_server.app.loading.rerankers import find_pair_prompt
from tokenwire_server.app.loading.sources import ModelSources
from tokenwire_server.app.settings import ServeSettings, flag_of
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.engines.vllm.launch.files import ModelFiles
from tokenwire_server.engines.vllm.setup import EngineOptions, EngineSetup
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

# Our parser takes these flags, so one reaches vLLM's parser only if it was abbreviated.
_SET_FROM_SETTINGS = {
    *("model", "revision", "dtype", "max_model_len", "served_model_name", "config_format"),
    *("tokenizer", "tokenizer_revision", "skip_tokenizer_init", "reasoning_parser"),
    *("generation_config", "override_generation_config", "download_dir", "hf_token"),
    "allowed_media_domains",
}


def read_engine_flags(words: Sequence[str]) -> dict[str, Any]:
    flags = vllm_arguments.parse_flags(words)
    if "model_tag" in flags:
        raise StartupError(f"{flags['model_tag']!r} is not the value of any flag.")
    for name in sorted(_SET_FROM_SETTINGS & flags.keys()):
        raise StartupError(f"Write {flag_of(name)} in full.")
    if plugin := flags.get("reasoning_parser_plugin"):
        vllm_arguments.import_reasoning_plugin(plugin)
    return flags


class VllmSetup(EngineSetup):
    """Also makes vLLM's chat renderer, which is in a layer that `engines` cannot import."""

    def __init__(
        self, settings: ServeSettings, sources: ModelSources, flags: dict[str, Any]
    ) -> None:
        files = ModelFiles(
            sources.checkpoint, sources.tokenizer_path, sources.backend, sources.traits
        )
        config = read_generation_config(settings.generation_config, sources.checkpoint)
        options = EngineOptions(
            served_names=settings.names,
            dtype=settings.dtype,
            max_model_len=settings.max_model_len,
            generation_config=settings.generation_config,
            suppressed_count=len(suppressed_ids(config)),
            text_only=settings.text_only,
            adapters=settings.adapters,
            may_update_weights=bool(settings.admin_key),
            pair_prompt=find_pair_prompt(settings, sources, flags),
            flags=flags,
        )
        super().__init__(files, options)
        # The vllm backend must give exactly vLLM's ids, also for markers that a user typed.
        self._protects_markers = not (
            sources.traits.loads_through_vllm or settings.no_marker_protection
        )

    def renderer(self, tokenizer: Tokenizer, template: str | None) -> Renderer | None:
        from tokenwire_server.prompts.vllm import VllmRenderer

        if template and hasattr(self.tokenizer, "mistral"):
            raise StartupError(
                "vLLM's Mistral tokenizer takes no --chat-template. Drop one of them."
            )
        try:
            return VllmRenderer(
                self.model_config, tokenizer, template, protect_markers=self._protects_markers
            )
        except InvalidRequestError as error:
            log.warning("%s", error.problem)
            return None
