"""Whether the engine may generate, as one value, and the table of the changes that it allows.

The engine generates only while no admin holds it, it is awake, and its weights are whole.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from tokenwire.errors import InternalError


class Flow(Enum):
    OPEN = auto()
    CLOSED = auto()
    """New generations are held, and those on the engine go on."""
    FROZEN = auto()
    """The engine takes no step."""


class Weights(Enum):
    """Each value says why the weights must not be used. Some take a cause."""

    WHOLE = ""
    LOADING = "the weights are being updated"
    RECEIVING = "the weights are being transferred"
    LACKING = "the transfer is not whole: {}"
    """The transfer stays open, so that the trainer can send the rest."""
    ABANDONED = "a transfer of the weights was given up, and an update must follow"
    DISCARDED = "the weights were discarded, and need an update"
    FAILED = "an update of the weights failed, and another must succeed: {}"


_IN_TRANSFER = {Weights.RECEIVING, Weights.LACKING}
_AT_REST = {Weights.WHOLE, Weights.ABANDONED, Weights.DISCARDED, Weights.FAILED}
_WITH_A_CAUSE = {Weights.LACKING, Weights.FAILED}
# Each value, and those that it may follow.
TRANSITIONS: dict[Flow | Weights, set[Flow] | set[Weights]] = {
    Flow.OPEN: {Flow.CLOSED},
    Flow.CLOSED: {Flow.OPEN, Flow.FROZEN},
    Flow.FROZEN: {Flow.CLOSED, Flow.FROZEN},
    Weights.LOADING: _AT_REST,
    Weights.RECEIVING: _AT_REST,
    Weights.DISCARDED: _AT_REST,
    Weights.LACKING: _IN_TRANSFER,
    Weights.ABANDONED: _IN_TRANSFER,
    Weights.FAILED: {Weights.LOADING, *_IN_TRANSFER},
    Weights.WHOLE: {Weights.LOADING, *_IN_TRANSFER},
}


@dataclass(frozen=True)
class EngineState:
    """The leader decides it, and every worker's `Gate` has a copy."""

    flow: Flow = Flow.OPEN
    weights: Weights = Weights.WHOLE
    is_held: bool = False
    """Whether an admin has paused the engine, and not resumed it."""
    asleep: frozenset[str] = frozenset()
    """The parts of the engine whose memory is given back."""
    failure: str = ""
    """If set, why generations are refused in place of being held, until the weights are whole."""
    version: str = "initial"
    cache_label: str = ""
    """If set, it keeps these weights' prefixes apart in a store that other servers share."""

    @property
    def obstacle(self) -> str:
        """Why the engine could not generate even if it were resumed."""
        if self.asleep:
            return "the engine is asleep"
        return self.weights_problem

    @property
    def weights_problem(self) -> str:
        return self.failure if self.weights in _WITH_A_CAUSE else self.weights.value

    @property
    def pause_reason(self) -> str:
        return "" if self.flow is Flow.OPEN else self.obstacle or "an admin paused the engine"

    @property
    def is_receiving(self) -> bool:
        return self.weights in _IN_TRANSFER

    def with_flow(self, flow: Flow) -> Self:
        self._check(flow, self.flow, flow is not Flow.OPEN or not (self.is_held or self.obstacle))
        return replace(self, flow=flow)

    def with_weights(self, weights: Weights, cause: str = "") -> Self:
        self._check(weights, self.weights, self.flow is Flow.FROZEN)
        failure = weights.value.format(cause) if weights in _WITH_A_CAUSE else self.failure
        return replace(self, weights=weights, failure="" if weights is Weights.WHOLE else failure)

    def _check(self, new: Flow | Weights, old: Flow | Weights, is_safe: bool) -> None:
        if old not in TRANSITIONS[new] or not is_safe:
            raise InternalError(f"the engine cannot become {new.name} in the state {self}")
