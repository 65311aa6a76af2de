"""Tells vLLM what we decided about formats and tokenizers, so that it guesses at nothing."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server import vllm_arguments
from tokenwire_server.checkpoint import Checkpoint, Format, mistral_tokenizer_file
from tokenwire_server.checkpoint.files import clean_folder
from tokenwire_server.cli.settings import ServeSettings
from tokenwire_server.engines.base import Generator
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)


class VllmSetup:
    def __init__(
        self,
        settings: ServeSettings,
        checkpoint: Checkpoint,
        backend: str,
        tokenizer_path: Path,
        flags: dict[str, Any],
    ) -> None:
        is_mistral = checkpoint.format is Format.MISTRAL
        shared = backend in ("huggingface", "mistral", "vllm")
        # Where vLLM cannot load our tokenizer it gets the model's own, which some models need.
        folder = _as_folder(tokenizer_path, backend) if shared else checkpoint.folder
        names = [entry.name for entry in folder.iterdir()]
        mistral_file = mistral_tokenizer_file(names)
        if backend == "huggingface" or not mistral_file:
            mode = "auto" if backend == "vllm" else "hf"
        else:
            mode = (
                "mistral"
                if is_mistral or backend == "mistral" or "tokenizer.json" not in names
                else "hf"
            )
        self._no_grammars_because = ""
        if not shared:
            self._no_grammars_because = f"vLLM cannot load the {backend} backend's vocabulary"
        elif backend == "mistral" and not (mistral_file or "").endswith(".json"):
            self._no_grammars_because = (
                "vLLM has no grammars for Mistral's SentencePiece tokenizers"
            )
        self.values = {
            "model": str(checkpoint.folder),
            "served_model_name": [settings.served_model_name or settings.model],
            "dtype": settings.dtype,
            "max_model_len": settings.max_model_len,
            "config_format": "mistral" if is_mistral else "hf",
            "load_format": "mistral" if is_mistral else "hf",
            "tokenizer": str(folder),
            "tokenizer_mode": mode,
            "skip_tokenizer_init": backend != "vllm"
            and mode != "mistral"
            and "tokenizer.json" not in names,
            **flags,
        }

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
        from tokenwire_server.engines.vllm import VllmEngine

        return VllmEngine(arguments, self._no_grammars_because)


def _as_folder(path: Path, backend: str) -> Path:
    """vLLM takes a folder, and finds a tokenizer in it by the file's name."""
    if path.is_dir():
        return clean_folder(path)
    if path.suffix != ".json":
        return clean_folder(
            path.parent, main=(path, "tokenizer.model" + path.name.rpartition(".model")[2])
        )
    is_tekken = backend == "mistral" or mistral_tokenizer_file([path.name])
    return clean_folder(path.parent, main=(path, "tekken.json" if is_tekken else "tokenizer.json"))
