"""Reads generation_config.json for what it says besides the defaults of sampling."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire_server.checkpoint import Checkpoint, read_json
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

# The settings with which transformers would generate something else, and the value of each that
# changes nothing. So does an empty one.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time", "top_h")),
    "token_healing": False,
}


def read_generation_config(source: str, checkpoint: Checkpoint) -> Mapping[str, Any]:
    """`source` is the value of --generation-config."""
    if source == "auto":
        return checkpoint.generation_config
    if source == "vllm":
        return {}
    if not (path := Path(source).expanduser() / "generation_config.json").is_file():
        raise StartupError(
            f"--generation-config must be auto, vllm, or a folder; there is no {path}."
        )
    return read_json(path)


def suppressed_ids(config: Mapping[str, Any]) -> frozenset[int]:
    ids = [] if config.get("suppress_tokens") is None else config["suppress_tokens"]
    if not isinstance(ids, list) or any(type(token_id) is not int for token_id in ids):
        raise StartupError(
            "generation_config.json: suppress_tokens must be a list of token ids. Correct it, or "
            "leave the file out with --generation-config vllm."
        )
    return frozenset(ids)


def warn_of_unapplied(
    config: Mapping[str, Any], defaults: SamplingParams, context_length: int | None
) -> None:
    names = [
        name
        for name, neutral in _NOT_APPLIED.items()
        if config.get(name) not in (None, neutral, [], {})
    ]
    length = config.get("max_length")
    is_shorter = isinstance(length, int) and length < (context_length or 0)
    if is_shorter and not defaults.HasField("max_tokens"):
        names.append("max_length")
    advice = ""
    if config.get("do_sample") is False and defaults.temperature and defaults.top_k != 1:
        names.append("do_sample")
        advice = """ For greedy decoding, give --default-sampling '{"temperature": 0}'."""
    if names:
        settings = ", ".join(f"{name}: {json.dumps(config[name])[:60]}" for name in names)
        log.warning(
            "generation_config.json has settings that are not applied: %s.%s", settings, advice
        )
