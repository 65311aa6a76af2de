"""What a tokenizer backend says about itself, so that start-up never has to know it by name."""

from dataclasses import dataclass
from enum import Enum, auto


class ChatRendering(Enum):
    """What turns a conversation into this backend's ids."""

    TEMPLATE = auto()
    MISTRAL_COMMON = auto()
    VLLM = auto()


@dataclass(frozen=True)
class Traits:
    """The defaults suit a backend that reads a vocabulary from the model's folder."""

    reads_files: bool = True
    """If not, it lacks the model's special tokens, and so cannot use the model's template."""
    encodes_text: bool = True
    """If not, its input is ids that are written as numbers."""
    uses_tokenizer_config: bool = True
    """Whether the tokens that tokenizer_config.json names, such as bos_token, apply to it."""
    rendering: ChatRendering = ChatRendering.TEMPLATE
    vllm_mode: str | None = None
    """The tokenizer mode in which vLLM reads the same files, if it can. Its grammars need that."""
    loads_through_vllm: bool = False
