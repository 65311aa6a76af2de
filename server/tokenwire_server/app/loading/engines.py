"""The engines that --engine can name: what each needs, and how it is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from tokenwire_server.app.loading.images import NoImagesError, transformers_processor
from tokenwire_server.app.loading.vllm_setup import VllmSetup
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.capability import Capability
from tokenwire_server.checkpoint import Checkpoint, CheckpointFormat
from tokenwire_server.checkpoint.kinds import is_encoder, is_whisper
from tokenwire_server.checkpoint.pooling import read_pooling, usable_positions
from tokenwire_server.checkpoint.speech import read_speech
from tokenwire_server.engines.base import AnyEngine
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.engines.vllm.launch.shared import EngineClientSlot
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.weights.updates import UpdateChecker


@dataclass(frozen=True)
class EngineInputs:
    settings: ServeSettings
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    vllm: VllmSetup
    slot: EngineClientSlot | None
    """Set in a worker, which connects to the engine that the supervisor has started."""


@dataclass(frozen=True)
class EngineKind:
    name: str
    load: Callable[[EngineInputs], AnyEngine] | None
    """None if the server only tokenizes, and so needs no weights."""
    obstacle: Callable[[], str] = str
    """Why the engine cannot run on this machine, or an empty string."""
    advice: str = ""
    """What to tell the operator after the obstacle."""
    uses_vllm: bool = False
    """Whether vLLM's engine flags apply."""


def _vllm_obstacle() -> str:
    if not vllm_arguments.is_installed():
        return "vLLM is not installed"
    return "" if vllm_arguments.has_device() else "vLLM finds no device"


def _torch_obstacle() -> str:
    return "" if find_spec("torch") and find_spec("transformers") else "No engine is installed"


def _load_torch(inputs: EngineInputs) -> AnyEngine:
    pooling = read_pooling(inputs.checkpoint, inputs.vllm.pair_prompt)
    asked = inputs.settings.stated_length
    if not pooling and is_encoder(inputs.checkpoint.config):
        raise StartupError(
            f"{inputs.checkpoint.original} is an encoder, which cannot generate, and it has no "
            "modules.json to say how it embeds. Serve only its tokenizer with --engine none."
        )
    positions = usable_positions(inputs.checkpoint)
    if positions and asked and asked > positions:
        raise StartupError(
            f"--max-model-len is {asked}, but the model's context length is {positions}."
        )
    if not (context_length := asked or (pooling and pooling.max_length) or positions):
        raise StartupError("config.json states no context length. Give one with --max-model-len.")
    from tokenwire_server.engines import torch

    if is_whisper(inputs.checkpoint.config):
        speech = read_speech(inputs.checkpoint)
        weights = torch.load_model(inputs.checkpoint, inputs.settings.dtype)
        return torch.TorchTranscriber(weights, inputs.checkpoint.folder, speech, context_length)
    if pooling:
        weights = torch.load_model(inputs.checkpoint, inputs.settings.dtype, pooling=pooling)
        return torch.TorchPooler(weights, pooling, min(context_length, positions or context_length))
    processor, missing = None, {}
    try:
        processor = _processor_for_torch(inputs)
    except NoImagesError as why:
        missing[Capability.IMAGES] = str(why)
    weights = torch.load_model(inputs.checkpoint, inputs.settings.dtype, bool(processor))
    engine = torch.TorchEngine(
        weights,
        inputs.tokenizer,
        inputs.eos_ids,
        context_length,
        UpdateChecker(inputs.checkpoint),
        processor,
    )
    engine.missing |= missing
    return engine


def _processor_for_torch(inputs: EngineInputs) -> ImageProcessor | None:
    if inputs.settings.text_only or not inputs.checkpoint.has_vision:
        return None
    if inputs.checkpoint.format is CheckpointFormat.MISTRAL:
        raise NoImagesError("in Mistral's format, only vLLM runs a vision tower")
    return transformers_processor(inputs.checkpoint, inputs.tokenizer, keeps_features=True)


_VLLM = EngineKind(
    "vllm",
    lambda inputs: inputs.vllm.engine(inputs.slot),
    _vllm_obstacle,
    "Use --engine torch, without vLLM's flags.",
    uses_vllm=True,
)
_TORCH = EngineKind(
    "torch",
    _load_torch,
    _torch_obstacle,
    "In Tokenwire's source folder, run pip install '.[vllm]' on a GPU host or "
    "pip install '.[torch]' elsewhere; or only tokenize, with --engine none.",
)
ENGINES = {kind.name: kind for kind in (_VLLM, _TORCH, EngineKind("none", None))}


def choose_engine(name: str, has_vllm_flags: bool) -> tuple[EngineKind, str]:
    """Returns the engine and the reason. `auto` is vLLM wherever it can run."""
    if name in ENGINES:
        kind, reason = ENGINES[name], "--engine says so"
    elif (obstacle := _VLLM.obstacle()) and not has_vllm_flags:
        kind, reason = _TORCH, obstacle
    else:
        kind, reason = _VLLM, "vLLM is installed and has a device"
    if obstacle := kind.obstacle():
        raise StartupError(f"{obstacle}. {kind.advice}")
    return kind, reason
