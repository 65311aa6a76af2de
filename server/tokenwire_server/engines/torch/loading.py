"""Loads a checkpoint of either format as a transformers model."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from tokenwire_server.checkpoint import Checkpoint, CheckpointFormat
from tokenwire_server.checkpoint.formats import MISTRAL_NAMES
from tokenwire_server.checkpoint.kinds import is_whisper
from tokenwire_server.checkpoint.pooling import Pooling
from tokenwire_server.engines.base import EngineFacts
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.weights import names

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"float": torch.float32, "half": torch.float16}
_ONLY_VLLM = (
    *("moe", "multimodal", "quantization", "quantization_config"),
    *("qk_nope_head_dim", "yarn", "llama_4_scaling"),
)
_MISTRAL_VISION = ("vision_", "patch_merger.", "pre_mm_projector_norm.")


def load_model(
    checkpoint: Checkpoint, dtype: str, with_vision: bool = False, pooling: Pooling | None = None
) -> Any:
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    # Most CPUs only emulate half precision, several times slower.
    precision = _DTYPES.get(dtype, torch.float32 if device == "cpu" else "auto")
    transformers.utils.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": precision, "output_loading_info": True}
    try:
        if checkpoint.format is CheckpointFormat.MISTRAL:
            config = _mistral_config(checkpoint.config)
            weights = _mistral_weights(checkpoint, config.head_dim)
            loaded: Any = transformers.MistralForCausalLM.from_pretrained(
                None, config=config, state_dict=weights, **options
            )
        else:
            loaded = _model_class(checkpoint, with_vision, pooling).from_pretrained(
                checkpoint.folder, trust_remote_code=False, **options
            )
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"The torch engine cannot load {checkpoint.original}: {one_line(error)} "
            "Try --engine vllm, or serve only the tokenizer with --engine none."
        ) from None
    model, report = loaded
    # BERT's own pooler plays no part in an embedding, and many checkpoints leave it out.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(f"The weights in {checkpoint.original} lack {missing[0]}.")
    # An embedding model's checkpoint often has the head of its training, which plays no part.
    if not pooling and (unused := _unused(report["unexpected_keys"], checkpoint, with_vision)):
        raise StartupError(
            f"{type(model).__name__} has no place for {len(unused)} of the tensors in "
            f"{checkpoint.original}, such as {unused[0]}, so it would not be the model that was "
            "saved. Try --engine vllm, or serve only the tokenizer with --engine none."
        )
    if checkpoint.has_vision and not with_vision:
        _drop_vision_tower(model)
    size = model.num_parameters() / 1e6
    log.info("The torch engine runs %.0f million parameters on %s in %s", size, device, model.dtype)
    return model.to(device).eval()


def load_into(model: Any, update: Checkpoint) -> None:
    """Reads the tensors into the CPUs' memory first, so that a GPU never holds two models."""
    if update.format is CheckpointFormat.MISTRAL:
        tensors = _mistral_weights(update, model.config.head_dim)
    else:  # transformers knows how a checkpoint's names map to this model's.
        fresh = type(model).from_pretrained(update.folder, config=model.config, dtype=model.dtype)
        tensors = fresh.state_dict()
    model.load_state_dict(tensors, strict=False)  # A vision tower may have been dropped.


def _unused(unexpected: Collection[str], checkpoint: Checkpoint, with_vision: bool) -> list[str]:
    return sorted(
        name
        for name in unexpected
        if not (names.is_never_read(name, checkpoint) or names.is_for_drafting(name, checkpoint))
        and (with_vision or not names.is_for_vision(name))
    )


def _model_class(checkpoint: Checkpoint, with_vision: bool, pooling: Pooling | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    custom_code = checkpoint.config.get("auto_map") or {}
    # With a stock config, transformers would run its stock model, which may attend differently.
    if pooling and "AutoModel" in custom_code and "AutoConfig" not in custom_code:
        raise StartupError(
            "The model needs code of its own, which the torch engine never runs. Use --engine vllm."
        )
    if is_whisper(checkpoint.config):
        return transformers.WhisperForConditionalGeneration
    if pooling and pooling.pair_prompt and pooling.pair_prompt.answers:
        return transformers.AutoModelForCausalLM
    if pooling and pooling.task != "embed":
        return transformers.AutoModelForSequenceClassification
    if pooling:
        has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    can_see = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if can_see and (with_vision or not has_text_class):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _drop_vision_tower(model: Any) -> None:
    tower = model.get_encoder(modality="image")
    for name, module in list(model.named_modules()):
        if module is tower and module not in (model, model.base_model):
            model.set_submodule(name, torch.nn.Identity())


def _mistral_config(params: Mapping[str, Any]) -> Any:
    beyond = [key for key in _ONLY_VLLM if params.get(key)]
    if isinstance(params.get("sliding_window"), list):
        beyond.append("a sliding_window for each layer")
    if beyond:
        raise StartupError(
            f"params.json has {beyond[0]}, and the torch engine loads only plain dense "
            "Mistral-format models. Use --engine vllm."
        )
    return transformers.MistralConfig.from_dict(
        {
            "vocab_size": params["vocab_size"],
            "hidden_size": params["dim"],
            "intermediate_size": params["hidden_dim"],
            "num_hidden_layers": params["n_layers"],
            "num_attention_heads": params["n_heads"],
            "num_key_value_heads": params.get("n_kv_heads") or params["n_heads"],
            "head_dim": params["head_dim"],
            "rms_norm_eps": params["norm_eps"],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": params.get("rope_theta") or 1e4,
            },
            "max_position_embeddings": params["max_position_embeddings"],
            "sliding_window": params.get("sliding_window"),
            "tie_word_embeddings": bool(params.get("tied_embeddings")),
        }
    )


def _mistral_weights(checkpoint: Checkpoint, head_dim: int) -> dict[str, torch.Tensor]:
    weights = {}
    for path in checkpoint.weights:
        for name, tensor in load_file(path).items():
            if name.startswith(_MISTRAL_VISION):
                continue
            found = re.fullmatch(r"(layers\.\d+\.)?(.+)\.weight", name)
            if not found or found[2] not in MISTRAL_NAMES:
                raise StartupError(
                    f"{path.name} has {name}, which the torch engine cannot use. Use --engine vllm."
                )
            if found[2] in ("attention.wq", "attention.wk"):
                # Mistral interleaves each head's rotary pairs; transformers keeps two halves.
                pairs = tensor.unflatten(0, (-1, head_dim // 2, 2))
                tensor = pairs.transpose(1, 2).flatten(0, 2)
            layer = f"model.{found[1]}" if found[1] else ""
            weights[f"{layer}{MISTRAL_NAMES[found[2]]}.weight"] = tensor
    return weights


def facts_of(model: Any) -> EngineFacts:
    return EngineFacts(
        version=str(torch.__version__), dtype=str(model.dtype).removeprefix("torch.")
    )
