"""Turns the settings, and what was decided about the model's files, into vLLM's arguments."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.app.loading.adapters import lora_values
from tokenwire_server.app.loading.sources import ModelSources
from tokenwire_server.app.settings import ServeSettings, flag_of
from tokenwire_server.chat.capability import Capability
from tokenwire_server.checkpoint import CheckpointFormat, mistral_tokenizer_file
from tokenwire_server.checkpoint.adapters import AdapterChecker
from tokenwire_server.checkpoint.formats import weight_files
from tokenwire_server.checkpoint.pooling import read_pooling, usable_positions
from tokenwire_server.checkpoint.sources import Address
from tokenwire_server.checkpoint.updates import UpdateChecker
from tokenwire_server.checkpoint.views import clean_folder, is_view, lasting_copy
from tokenwire_server.engines.base import Generator, Pooler
from tokenwire_server.engines.vllm import arguments as vllm_arguments
from tokenwire_server.engines.vllm import releases
from tokenwire_server.engines.vllm.shared import EngineClientSlot, SharedEngine
from tokenwire_server.engines.vllm.worker import EXTENSION
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.config import read_tokenizer_config

log = logging.getLogger(__name__)

# Engine arguments that follow from our own settings. Only an abbreviated flag can reach them.
_OURS = {
    *("model", "revision", "dtype", "max_model_len", "served_model_name", "config_format"),
    *("tokenizer", "tokenizer_revision", "skip_tokenizer_init", "reasoning_parser"),
    *("generation_config", "override_generation_config", "download_dir", "hf_token"),
    "allowed_media_domains",
}


def read_engine_flags(words: Sequence[str]) -> dict[str, Any]:
    flags = vllm_arguments.parse_flags(words)
    if "model_tag" in flags:
        raise StartupError(f"{flags['model_tag']!r} is not the value of any flag.")
    for name in sorted(_OURS & flags.keys()):
        raise StartupError(f"Write {flag_of(name)} in full.")
    if plugin := flags.get("reasoning_parser_plugin"):
        vllm_arguments.import_reasoning_plugin(plugin)
    return flags


class VllmSetup:
    """Making one costs nothing and needs no vLLM. Its members import vLLM when they are used."""

    def __init__(
        self,
        settings: ServeSettings,
        sources: ModelSources,
        flags: dict[str, Any],
        seat: EngineClientSlot | None = None,
    ) -> None:
        self._seat = seat
        self._settings = settings
        self._sources = sources
        self._flags = flags

    @cached_property
    def values(self) -> dict[str, Any]:
        """The engine arguments. Wherever vLLM's own guess is right, they are left to it.

        That matters for formats, because a speculative draft model inherits whichever is named.
        """
        vllm_arguments.import_vllm()
        settings, checkpoint = self._settings, self._sources.checkpoint
        values = {
            "model": self._address.name,
            "revision": self._address.revision,
            "served_model_name": settings.names,
            "dtype": settings.dtype,
            "max_model_len": settings.max_model_len,
            "generation_config": settings.generation_config,
            **self._tokenizer_values(),
        }
        if checkpoint.format is CheckpointFormat.MISTRAL and not checkpoint.weights:
            values["config_format"] = "mistral"  # vLLM would go by the weights.
        # A vision model's processor cannot start without vLLM's tokenizer.
        has_no_images = settings.text_only or self._image_obstacle
        if has_no_images or (checkpoint.has_vision and values["skip_tokenizer_init"]):
            values["language_model_only"] = True
        elif checkpoint.has_vision:  # Otherwise vLLM sets memory aside for the longest video.
            values["limit_mm_per_prompt"] = {"video": 0, "audio": 0}
        if settings.admin_key and releases.needs_repacked_heads():
            values["worker_extension_cls"] = EXTENSION
        values |= self._flags | lora_values(settings, self._flags, self._checker)
        if values.get("enable_sleep_mode"):  # No update brings a speculative draft's weights back.
            preserved = values.get("sleep_preserve_parameter_names", [])
            if not any(pattern.startswith("draft.") for pattern in preserved):
                values["sleep_preserve_parameter_names"] = [*preserved, "draft.*"]
        return values

    @property
    def _image_obstacle(self) -> str:
        config = self._sources.checkpoint.config
        if config.get("use_unified_vision_chunk") or config.get("model_type") == "kimi_k25":
            return "vLLM takes Kimi K2.5's images only as `vision_chunk`, which is not served"
        return ""

    @cached_property
    def _checker(self) -> AdapterChecker:
        return AdapterChecker(self._sources.checkpoint)

    @cached_property
    def _address(self) -> Address:
        """The published name if possible, which every node resolves and which never changes."""
        checkpoint = self._sources.checkpoint
        # Any other loader than the default would read a dual repository's Hugging Face weights.
        may_stray = "load_format" in self._flags and checkpoint.format is CheckpointFormat.MISTRAL
        if checkpoint.address and not may_stray:
            return checkpoint.address
        return Address(_lasting(checkpoint.folder))

    def _tokenizer_values(self) -> dict[str, Any]:
        checkpoint, folder = self._sources.checkpoint, self._tokenizer_folder()
        names = [entry.name for entry in folder.iterdir()]
        mode = self._tokenizer_mode(names)
        is_loadable = (
            mode == "mistral"
            or "tokenizer.json" in names
            or self._sources.traits.loads_through_vllm
            or (
                self._flags.get("trust_remote_code") and "auto_map" in read_tokenizer_config(folder)
            )
        )
        values = {
            "tokenizer_mode": "auto" if mode == _guessed_mode(names) else mode,
            "skip_tokenizer_init": not is_loadable,
        }
        # Unless it is told otherwise, vLLM reads the tokenizer where it reads the model.
        is_published = self._address == checkpoint.address
        if folder != checkpoint.folder and not (is_published and folder == checkpoint.original):
            values["tokenizer"] = _lasting(folder)
        return values

    def _tokenizer_folder(self) -> Path:
        """Our tokenizer's, if vLLM can load it. If not, the model's own, which some models need."""
        sources = self._sources
        if sources.traits.vllm_mode and sources.tokenizer_path != sources.checkpoint.folder:
            return _as_folder(sources.tokenizer_path, sources.traits.vllm_mode)
        return sources.checkpoint.folder

    def _tokenizer_mode(self, names: list[str]) -> str:
        """The kind of tokenizer that vLLM should load from a folder with these files."""
        own = self._sources.traits.vllm_mode
        if own == "hf" or not mistral_tokenizer_file(names):
            return "hf"
        prefers_mistral = (
            own == "mistral" or self._sources.checkpoint.format is CheckpointFormat.MISTRAL
        )
        return "mistral" if prefers_mistral or "tokenizer.json" not in names else "hf"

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
                "A parser of vLLM's needs its tokenizer: a tokenizer.json or tekken.json in the "
                "model's folder, or the model's own code, with --trust-remote-code."
            )
        return vllm_tokenizer(self.model_config)

    @property
    def has_own_renderer(self) -> bool:
        """Whether vLLM renders this model's chats with code of its own, as it does DeepSeek's."""
        if self.values["skip_tokenizer_init"]:
            return False
        return self.model_config.tokenizer_mode not in ("auto", "hf", "mistral")

    def renderer(self, tokenizer: Tokenizer, template: str | None) -> Renderer | None:
        from tokenwire_server.prompts.vllm import VllmRenderer

        if template and hasattr(self.tokenizer, "mistral"):
            raise StartupError(
                "vLLM's Mistral tokenizer takes no --chat-template. Drop one of them."
            )
        # The vllm backend exists to give vLLM's very ids, typed markers included.
        protect = not (
            self._sources.traits.loads_through_vllm or self._settings.no_marker_protection
        )
        try:
            return VllmRenderer(self.model_config, tokenizer, template, protect_markers=protect)
        except InvalidRequestError as error:
            log.warning("%s", error.problem)
            return None

    def engine(self) -> Generator | Pooler:
        arguments = vllm_arguments.engine_arguments(self.values)
        from tokenwire_server.engines.vllm.core import Launch
        from tokenwire_server.engines.vllm.engine import VllmEngine

        if (launch := Launch(arguments, self._seat)).config.model_config.runner_type == "pooling":
            return self._pooler(launch)
        why = f"vLLM cannot load the {self._sources.backend} backend's vocabulary"
        updates = UpdateChecker(self._sources.checkpoint)
        engine = VllmEngine(
            launch, updates, "" if self._sources.traits.vllm_mode else why, self._checker
        )
        if self._image_obstacle:
            engine.missing[Capability.IMAGES] = self._image_obstacle
        return engine

    def shared_engine(self, folder: Path) -> SharedEngine:
        """Starts the engine that the workers will connect to."""
        arguments = vllm_arguments.engine_arguments(self.values)
        from tokenwire_server.engines.vllm.core import Launch, starting

        workers = self._settings.workers
        arguments._api_process_count, arguments._api_process_rank = workers, -1
        with starting():
            return SharedEngine(arguments, Launch(arguments).config, workers, folder)

    def _pooler(self, launch: Any) -> Pooler:
        from tokenwire_server.engines.vllm.pooler import VllmPooler, agreed_pooling

        if launch.config.lora_config:
            raise StartupError("Adapters are served only for a model that generates.")
        pooling = agreed_pooling(launch, read_pooling(self._sources.checkpoint))
        pooler = VllmPooler(launch, pooling)
        if pooling.max_length and not self._settings.max_model_len:
            pooler.context_length = min(pooler.context_length, pooling.max_length)
        found = self._sources.checkpoint
        if (usable := usable_positions(found)) and usable != found.context_length:
            pooler.context_length = min(pooler.context_length, usable)  # More would kill vLLM.
        return pooler


def _guessed_mode(names: list[str]) -> str:
    """What vLLM's mode `auto` means for a folder, unless the model has a mode of its own."""
    has_tokenizer = any(
        name == "tekken.json" or name.startswith("tokenizer.model.v") for name in names
    )
    return "mistral" if has_tokenizer and weight_files(names, CheckpointFormat.MISTRAL) else "hf"


def _lasting(folder: Path) -> str:
    """A view's name is random, so vLLM gets a copy with a stable one, in its own cache."""
    if not is_view(folder):
        return str(folder)
    vllm_arguments.import_vllm()
    from vllm import envs

    try:
        return str(lasting_copy(folder, Path(envs.VLLM_CACHE_ROOT) / "tokenwire"))
    except OSError as error:
        log.warning("vLLM will compile anew at each start, as its cache is not writable: %s", error)
        return str(folder)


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
