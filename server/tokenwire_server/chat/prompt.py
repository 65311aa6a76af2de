"""What a model reads."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Prompt:
    ids: list[int]
    kept: list[int] = field(default_factory=list)
    """The indexes of the messages whose sampled ids stand in the prompt unchanged."""
    reencoded: list[int] = field(default_factory=list)
    """The indexes of the messages that came with sampled ids which could not be kept."""
