"""Tells from a model's config what kind of model it is."""

import re
from collections.abc import Mapping
from typing import Any

from tokenwire_server.startup import StartupError

# The ends of transformers' class names, for heads that are not served.
_OTHER_TASK = re.compile(
    r"For(?!SequenceClassification)\w*(Classification|QuestionAnswering|MultipleChoice|CTC"
    r"|Detection|Segmentation|DepthEstimation|RewardModel)$"
)
_ADVICE = "Serve only its tokenizer with --engine none."


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether it is like BERT, in which every token sees the whole text."""
    model_type = str(config.get("model_type"))
    is_like_bert = "type_vocab_size" in config or "bert" in model_type or model_type == "mpnet"
    return is_like_bert and not config.get("is_decoder") and "decoder" not in model_type


def has_classifier_head(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures") or ()
    return any(name.endswith("ForSequenceClassification") for name in names)


def label_count(config: Mapping[str, Any]) -> int:
    return int(len(config.get("id2label") or ()) or config.get("num_labels", 2))


def is_whisper(config: Mapping[str, Any]) -> bool:
    return "WhisperForConditionalGeneration" in (config.get("architectures") or ())


def refuse_unserved_kind(model: str, config: Mapping[str, Any]) -> None:
    """An engine would load a part of such a model, and answer with nonsense."""
    name = str((config.get("architectures") or [config.get("model_type")])[0])
    if config.get("is_encoder_decoder") and not is_whisper(config):
        raise StartupError(
            f"{model} is an encoder-decoder model ({name}), and of that kind only Whisper is "
            f"served. {_ADVICE}"
        )
    if _OTHER_TASK.search(name):
        raise StartupError(
            f"{model} is a {name}, and only models that generate text, embed, rerank, classify "
            f"whole texts or transcribe are served. {_ADVICE}"
        )
