"""The parts of the service that every call on the engine uses."""

from dataclasses import dataclass

from tokenwire_server.service.state.admission import Admission
from tokenwire_server.service.state.gate import Gate
from tokenwire_server.service.state.lifecycle import Lifecycle
from tokenwire_server.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class SharedState:
    admission: Admission
    gate: Gate
    lifecycle: Lifecycle
    metrics: Metrics
