"""What a Whisper checkpoint says about its audio and its control tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenwire_server.checkpoint.files import read_json
from tokenwire_server.checkpoint.resolve import Checkpoint
from tokenwire_server.startup import StartupError


@dataclass(frozen=True, kw_only=True)
class Speech:
    rate: int
    """Samples in a second."""
    clip_seconds: int
    """The model hears no more than this at once."""
    tick: float
    """The seconds from one timestamp token to the next."""
    start_id: int
    end_id: int
    """Every higher id is a control token or a timestamp."""
    context_id: int | None
    """It comes before a text that the transcript is to follow."""
    untimed_id: int
    """It asks for no timestamps. The timestamps follow it in the vocabulary, from 0 seconds."""
    language_ids: Mapping[str, int]
    task_ids: Mapping[str, int]
    """Both are empty if the model knows only English."""


def read_speech(checkpoint: Checkpoint) -> Speech:
    audio = read_json(checkpoint.folder / "preprocessor_config.json")
    audio = audio or read_json(checkpoint.folder / "processor_config.json").get(
        "feature_extractor", {}
    )
    config = {**checkpoint.config, **checkpoint.generation_config}
    is_multilingual = config.get("is_multilingual", True)
    try:
        languages = config["lang_to_id"] if is_multilingual else {}
        return Speech(
            rate=audio["sampling_rate"],
            clip_seconds=audio["chunk_length"],
            tick=audio["chunk_length"] / config["max_source_positions"],
            start_id=config["decoder_start_token_id"],
            end_id=min(checkpoint.eos_token_ids),
            context_id=config.get("prev_sot_token_id"),
            untimed_id=config["no_timestamps_token_id"],
            language_ids={token.strip("<|>"): number for token, number in languages.items()},
            task_ids=config["task_to_id"] if is_multilingual else {},
        )
    except KeyError as key:
        raise StartupError(
            f"{checkpoint.original} does not state {key}. Copy generation_config.json and "
            "preprocessor_config.json from the Whisper that it was trained from."
        ) from None
