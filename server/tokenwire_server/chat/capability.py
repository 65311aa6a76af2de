"""The things that a served model may or may not be able to do."""

from collections.abc import Mapping
from enum import StrEnum, auto


class Capability(StrEnum):
    """The values are public: GetModel lists them, in this order."""

    CHAT = auto()
    COMPLETIONS = auto()
    TOKENIZE_CHAT = auto()
    TOOLS = auto()
    AUTO_TOOL_CHOICE = auto()
    STRUCTURED_OUTPUT = auto()
    PRIORITY = auto()
    OFFSETS = auto()
    MARKER_PROTECTION = auto()
    REASONING_EFFORT = auto()
    FILL_IN_THE_MIDDLE = auto()
    IMAGES = auto()
    ADAPTERS = auto()
    EMBED = auto()
    RERANK = auto()
    UPDATE_WEIGHTS = auto()
    TRANSFER_WEIGHTS = auto()
    SLEEP = auto()
    PAUSE = auto()
    KV_TRANSFER = auto()
    SAMPLING_MASK = auto()
    ROUTED_EXPERTS = auto()
    CLASSIFY = auto()
    TRANSCRIBE = auto()


Missing = Mapping[Capability, str]
"""The capabilities that something lacks, each with the reason to show the caller."""
