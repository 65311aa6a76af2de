"""What an engine is asked to do, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from tokenwire_server.chat.prompt import Prompt


@dataclass(slots=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The service has checked every value; the meanings are vLLM's."""

    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    """Every id that ends the sequence. An engine adds none of its own."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_ids: Sequence[int] = ()
    suppressed_ids: frozenset[int] = frozenset()
    """Never sampled, whatever the other options say."""
    logprobs: int | None = None
    """How many of the likeliest tokens to score at each position. None gives no scores at all."""
    scored_ids: Sequence[int] = ()
    """If any, these are scored at each position in place of the likeliest."""
    returns_mask: bool = False
    returns_experts: bool = False
    prompt_logprobs: int | None = None
    grammar: str | None = None
    """In llguidance's Lark dialect."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """One load of a LoRA adapter. Loading a name again makes another, with a new number."""

    name: str
    number: int
    folder: Path
    """A checked copy of its files, which stays until the engine has dropped it."""
    stacks_experts: bool = False
    """Whether each layer's experts share one pair of matrices, as PEFT saves them."""
    shares_name: bool = False
    """Whether an earlier load of the same name may still have jobs."""


class Routing(NamedTuple):
    """What a router in front of the server has said of a call."""

    session_id: str | None = None
    rank: int | None = None
    """The data-parallel rank that is to run it."""
    request_id: str = ""


@dataclass(slots=True)
class Job:
    """One sequence to generate."""

    prompt: Prompt
    sampling: Sampling
    priority: int = 0
    """Lower values are scheduled first."""
    cache_salt: str = ""
    """Jobs share cached prefixes only if their salts are equal."""
    adapter: Adapter | None = None
    routing: Routing = Routing()  # noqa: RUF009 (it is a tuple)
    kv_transfer: dict[str, Any] | None = None
    """What the engine's KV connector is to do for a split prefill and decode."""


@dataclass(slots=True)
class PoolingJob:
    """One input to embed, or one pair to score."""

    ids: list[int]
    second_type_from: int | None = None
    """Where token type 1 begins, for a model that tells the two texts of a pair apart by it."""
    priority: int = 0
    cache_salt: str = ""
    routing: Routing = Routing()  # noqa: RUF009 (it is a tuple)


class Score(NamedTuple):
    """The log probabilities at one position."""

    token_id: int
    logprob: float
    top: Sequence[tuple[int, float]]
    rank: int = 0
    """1 if the token is the likeliest, and 0 if its place is not known."""
    mask: Sequence[int] = ()
    """The ids that it was drawn from."""


class Ending(NamedTuple):
    """What an engine can say only with a job's last step."""

    kv_transfer: dict[str, Any] | None
    experts: bytes
    """A NumPy file."""


class Step(Struct):
    """The tokens generated since the last step."""

    token_ids: Sequence[int]
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    """In the first step, for every prompt token but the first."""
    cached_tokens: int = 0
    ending: Ending | None = None
