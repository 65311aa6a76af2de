"""Tells from a model's config what kind of model it is."""

import re
from collections.abc import Mapping
from typing import Any

from tokenwire_server.startup import StartupError

# The ends of transformers' class names, for heads that neither generate, embed nor rerank.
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


def refuse_unserved_kind(model: str, config: Mapping[str, Any]) -> None:
    """An engine would load a part of such a model, and answer with nonsense."""
    name = str((config.get("architectures") or [config.get("model_type")])[0])
    if config.get("is_encoder_decoder"):
        raise StartupError(
            f"{model} is an encoder-decoder model ({name}), as those for speech and translation "
            f"are, and that kind is not served. {_ADVICE}"
        )
    if _OTHER_TASK.search(name):
        raise StartupError(
            f"{model} is a {name}, and only models that generate text, embed or rerank are "
            f"served. {_ADVICE}"
        )
