"""Tells vLLM what we decided about formats and tokenizers, so that it guesses at nothing."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.app.sources import ModelSources
from tokenwire_server.checkpoint import Format, mistral_tokenizer_file
from tokenwire_server.checkpoint.views import clean_folder
from tokenwire_server.engines.base import Generator
from tokenwire_server.engines.vllm import arguments as vllm_arguments
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


class VllmSetup:
    """Making one costs nothing and needs no vLLM. Its members import vLLM when they are used."""

    def __init__(
        self, settings: ServeSettings, sources: ModelSources, flags: dict[str, Any]
    ) -> None:
        self._settings = settings
        self._sources = sources
        self._flags = flags

    @cached_property
    def values(self) -> dict[str, Any]:
        """The fields of vLLM's engine arguments."""
        settings, checkpoint = self._settings, self._sources.checkpoint
        is_mistral = checkpoint.format is Format.MISTRAL
        names = [entry.name for entry in self._tokenizer_folder.iterdir()]
        mode = self._sources.traits.vllm_mode
        if mode not in ("hf", "mistral") and mistral_tokenizer_file(names):
            mode = "mistral" if is_mistral or "tokenizer.json" not in names else "hf"
        elif not mode or not mistral_tokenizer_file(names):
            mode = "auto" if mode == "auto" else "hf"
        return {
            "model": str(checkpoint.folder),
            "served_model_name": [settings.served_model_name or settings.model],
            "dtype": settings.dtype,
            "max_model_len": settings.max_model_len,
            "config_format": "mistral" if is_mistral else "hf",
            "load_format": "mistral" if is_mistral else "hf",
            "tokenizer": str(self._tokenizer_folder),
            "tokenizer_mode": mode,
            "skip_tokenizer_init": not self._sources.traits.loads_through_vllm
            and mode != "mistral"
            and "tokenizer.json" not in names,
            **self._flags,
        }

    @cached_property
    def _tokenizer_folder(self) -> Path:
        # Where vLLM cannot load our tokenizer it gets the model's own, which some models need.
        mode = self._sources.traits.vllm_mode
        return (
            _as_folder(self._sources.tokenizer_path, mode)
            if mode
            else self._sources.checkpoint.folder
        )

    @property
    def _no_grammars_because(self) -> str:
        mode = self._sources.traits.vllm_mode
        if not mode:
            return f"vLLM cannot load the {self._sources.backend} backend's vocabulary"
        file = mistral_tokenizer_file([entry.name for entry in self._tokenizer_folder.iterdir()])
        if mode == "mistral" and not (file or "").endswith(".json"):
            return "vLLM has no grammars for Mistral's SentencePiece tokenizers"
        return ""

    @cached_property
    def model_config(self) -> Any:
        try:
            return vllm_arguments.engine_arguments(self.values).create_model_config()
        except Exception as error:
            raise StartupError(f"vLLM rejects this model: {one_line(error)}") from None

    @property
    def tokenizer(self) -> Any:
        from tokenwire_server.tokenizers.vllm import vllm_tokenizer

        if self.values["skip_tokenizer_init"]:
            raise StartupError(
                "A vllm: parser needs a tokenizer.json or tekken.json in the model's folder."
            )
        return vllm_tokenizer(self.model_config)

    def renderer(self, tokenizer: Tokenizer, template: str | None) -> Renderer | None:
        from tokenwire_server.prompts.vllm import VllmRenderer

        if template and self.values["tokenizer_mode"] == "mistral":
            raise StartupError(
                "vLLM's Mistral tokenizer takes no --chat-template. Drop one of them."
            )
        try:
            return VllmRenderer(self.model_config, tokenizer, template)
        except InvalidRequestError as error:
            log.warning("%s", error.problem)
            return None

    def engine(self) -> Generator:
        arguments = vllm_arguments.engine_arguments(self.values)
        from tokenwire_server.engines.vllm.engine import VllmEngine

        return VllmEngine(arguments, self._no_grammars_because)


def _as_folder(path: Path, mode: str) -> Path:
    """vLLM takes a folder, and finds a tokenizer in it by the file's name."""
    if path.is_dir():
        return clean_folder(path)
    if path.suffix != ".json":
        return clean_folder(
            path.parent, main=(path, "tokenizer.model" + path.name.rpartition(".model")[2])
        )
    is_tekken = mode == "mistral" or mistral_tokenizer_file([path.name])
    return clean_folder(path.parent, main=(path, "tekken.json" if is_tekken else "tokenizer.json"))
