"""From a model's files and the operator's choices to vLLM's arguments, and to a running engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire_server.chat.capability import Capability
from tokenwire_server.checkpoint.kinds import is_whisper
from tokenwire_server.checkpoint.rerankers import PairPrompt
from tokenwire_server.checkpoint.speech import read_speech
from tokenwire_server.engines.base import AnyEngine
from tokenwire_server.engines.vllm import releases
from tokenwire_server.engines.vllm.launch.arguments import (
    engine_arguments,
    import_vllm,
    make_room_for_bad_words,
)
from tokenwire_server.engines.vllm.launch.files import ModelFiles, file_values
from tokenwire_server.engines.vllm.launch.lora_arguments import lora_values
from tokenwire_server.engines.vllm.launch.shared import EngineClientSlot, SharedEngine
from tokenwire_server.engines.vllm.weights.worker import EXTENSION
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.weights.adapters import AdapterChecker
from tokenwire_server.weights.updates import UpdateChecker


@dataclass(frozen=True)
class EngineOptions:
    served_names: list[str]
    dtype: str
    max_model_len: int | None
    generation_config: str
    suppressed_count: int
    """How many ids every job will rule out."""
    text_only: bool
    adapters: Sequence[tuple[str, str]]
    """The name and the path of each LoRA adapter that is loaded at start-up."""
    may_update_weights: bool
    pair_prompt: PairPrompt | None
    flags: Mapping[str, Any]
    """The engine arguments that the operator gave in vLLM's flags. They override ours."""


class EngineSetup:
    """Making one costs nothing and needs no vLLM. Its members import vLLM when they are used."""

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._files = files
        self._checkpoint = files.checkpoint
        self._options = options
        self.pair_prompt = options.pair_prompt

    @cached_property
    def values(self) -> dict[str, Any]:
        """The engine arguments, by name."""
        import_vllm()
        # A job that follows a cut thought rules out one id more.
        make_room_for_bad_words(self._options.suppressed_count + 1)
        options, has_vision = self._options, self._checkpoint.has_vision
        values = file_values(self._files, options.flags)
        values |= {
            "served_model_name": options.served_names,
            "dtype": options.dtype,
            "max_model_len": options.max_model_len,
            "generation_config": options.generation_config,
        }
        # A vision model's processor cannot start without vLLM's tokenizer.
        has_no_images = options.text_only or self._image_obstacle
        if has_no_images or (has_vision and values["skip_tokenizer_init"]):
            values["language_model_only"] = True
        elif has_vision:  # Otherwise vLLM sets memory aside for the longest video.
            values["limit_mm_per_prompt"] = {"video": 0, "audio": 0}
        if options.may_update_weights and releases.needs_repacked_heads():
            values["worker_extension_cls"] = EXTENSION
        values |= options.flags
        if self.pair_prompt and self.pair_prompt.answers:
            values["hf_overrides"] = self._as_classifier() | values.get("hf_overrides", {})
        values |= lora_values(options.adapters, options.flags, self._adapter_checker)
        if values.get("enable_sleep_mode"):  # No update brings a speculative draft's weights back.
            preserved = values.get("sleep_preserve_parameter_names", [])
            if not any(pattern.startswith("draft.") for pattern in preserved):
                values["sleep_preserve_parameter_names"] = [*preserved, "draft.*"]
        return values

    @cached_property
    def model_config(self) -> Any:
        try:
            return engine_arguments(self.values).create_model_config()
        except Exception as error:
            raise StartupError(f"vLLM rejects this model: {one_line(error)}") from None

    @property
    def tokenizer(self) -> Any:
        from tokenwire_server.tokenizers.backends.vllm import vllm_tokenizer

        if self.values["skip_tokenizer_init"]:
            raise StartupError(
                "A parser of vLLM's needs its tokenizer: a tokenizer.json or tekken.json in the "
                "model's folder, or the model's own code, with --trust-remote-code."
            )
        return vllm_tokenizer(self.model_config)

    @property
    def has_own_renderer(self) -> bool:
        """Whether vLLM renders this model's chats with code, not a template, as for DeepSeek."""
        if self.values["skip_tokenizer_init"]:
            return False
        return self.model_config.tokenizer_mode not in ("auto", "hf", "mistral")

    def engine(self, slot: EngineClientSlot | None = None) -> AnyEngine:
        """Starts an engine, or with a `slot` connects to the shared one. Blocks while it loads."""
        arguments = engine_arguments(self.values)
        from tokenwire_server.engines.vllm.core import Launch
        from tokenwire_server.engines.vllm.engine import VllmEngine

        launch = Launch(arguments, slot)
        if launch.config.model_config.runner_type == "pooling":
            from tokenwire_server.engines.vllm.pooler import VllmPooler

            is_length_given = bool(self._options.max_model_len)
            return VllmPooler(launch, self._checkpoint, self.pair_prompt, is_length_given)
        if is_whisper(self._checkpoint.config):
            from tokenwire_server.engines.vllm.transcriber import VllmTranscriber

            return VllmTranscriber(launch, read_speech(self._checkpoint))
        missing = {}
        if not self._files.tokenizer_traits.vllm_mode:
            missing[Capability.STRUCTURED_OUTPUT] = (
                f"vLLM cannot load the {self._files.tokenizer_backend} backend's vocabulary"
            )
        if self._image_obstacle:
            missing[Capability.IMAGES] = self._image_obstacle
        return VllmEngine(launch, UpdateChecker(self._checkpoint), self._adapter_checker, missing)

    def shared_engine(self, workers: int, folder: Path) -> SharedEngine:
        """Starts the engine that the workers will connect to. Blocks while it loads."""
        return SharedEngine(engine_arguments(self.values), workers, folder)

    def _as_classifier(self) -> dict[str, Any]:
        """vLLM then keeps of a language model's head only the rows of the answers."""
        assert self.pair_prompt
        answers, name = list(self.pair_prompt.answers), self._checkpoint.config["architectures"][0]
        return {
            "architectures": [f"{name.rpartition('For')[0]}ForSequenceClassification"],
            "classifier_from_token": answers,
            "method": "from_2_way_softmax" if len(answers) == 2 else "no_post_processing",
        }

    @property
    def _image_obstacle(self) -> str:
        config = self._checkpoint.config
        if config.get("use_unified_vision_chunk") or config.get("model_type") == "kimi_k25":
            return "vLLM takes Kimi K2.5's images only as `vision_chunk`, which is not served"
        return ""

    @cached_property
    def _adapter_checker(self) -> AdapterChecker:
        return AdapterChecker(self._checkpoint)
