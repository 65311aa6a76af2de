"""Finds the files of the model and its tokenizer, and the backend that reads the latter."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tokenwire_server import checkpoint
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import Checkpoint, CheckpointFormat
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.config import read_tokenizer_config
from tokenwire_server.tokenizers.registry import detect_backend, traits_of
from tokenwire_server.tokenizers.traits import Traits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSources:
    checkpoint: Checkpoint
    tokenizer_path: Path
    backend: str
    backend_reason: str

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.backend)

    @property
    def tokenizer_folder(self) -> Path:
        return self.tokenizer_path if self.tokenizer_path.is_dir() else self.tokenizer_path.parent

    @cached_property
    def tokenizer_config(self) -> Mapping[str, Any]:
        """tokenizer_config.json, or nothing if it does not describe this backend's tokens."""
        applies = self.traits.uses_tokenizer_config and self.traits.reads_files
        return read_tokenizer_config(self.tokenizer_folder) if applies else {}

    def chat_templates(self) -> dict[str, str]:
        """The templates beside the tokenizer, else the model's, by name."""
        if not self.traits.reads_files:
            return {}
        find = partial(checkpoint.chat_templates, for_images=self.checkpoint.has_vision)
        return find(self.tokenizer_folder) or find(self.checkpoint.folder)


def given_template(settings: ServeSettings) -> str | None:
    """As in vLLM, --chat-template is a file's name or the template itself."""
    if not (given := settings.chat_template):
        return None
    is_text = ("{{" in given or "{%" in given) and not os.path.exists(given)  # noqa: PTH110
    template = given if is_text else checkpoint.read_text(Path(given))
    if not template.strip():
        raise StartupError(f"--chat-template {given} is an empty file.")
    return template


def find_sources(settings: ServeSettings, backend: str | None, weights: bool) -> ModelSources:
    """`backend` is the one that the operator named. Downloads what the cache lacks."""
    # A backend that was named may want the files of the format that was not chosen.
    may_cross_formats = bool(backend and not traits_of(backend).loads_through_vllm)
    found = checkpoint.resolve(
        settings.model,
        revision=settings.revision,
        format=None
        if settings.checkpoint_format == "auto"
        else CheckpointFormat(settings.checkpoint_format),
        weights=weights,
        all_tokenizers=may_cross_formats and not settings.tokenizer,
    )
    path = found.original if may_cross_formats else found.folder
    if settings.tokenizer:
        path = checkpoint.resolve_tokenizer(settings.tokenizer)
    reason = "--tokenizer-backend says so"
    if not backend:
        prefer_mistral = found.format is CheckpointFormat.MISTRAL and not settings.tokenizer
        backend, reason = detect_backend(path, prefer_mistral)
    log.info("Tokenizer backend: %s (%s)", backend, reason)
    return ModelSources(found, path, backend, reason)
