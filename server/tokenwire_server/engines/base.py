"""The contract of an engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.chat.capability import Missing
from tokenwire_server.chat.job import Adapter, Job, PoolingJob, Routing, Step
from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.checkpoint.pooling import Pooling
from tokenwire_server.checkpoint.speech import Speech
from tokenwire_server.images.base import ImageProcessor

# Bounds the size of a message, and the time that it takes to make, after a reader's long pause.
_MAX_MERGED_TOKENS = 256
MAX_MERGED_SCORES = 32


class NewWeights(NamedTuple):
    """The service puts this between a job's last step on old weights and its first on new ones."""

    version: str


Report = Step | NewWeights | Exception | None
"""News of a job: a step, an error that ends it early, or None after its last step."""
Vector = NDArray[np.float32]
Abort = Callable[[], None]
"""Ends a job. It never blocks or fails, and does nothing once the job has ended."""


class Outbox:
    """One job's reports, until they are read. Steps that wait are merged. Not thread-safe."""

    __slots__ = ("_interval", "_is_gathering", "_least_tokens", "_on_first", "_reader", "unread")

    def __init__(self, on_first: Callable[[], object], interval: int = 1) -> None:
        """`on_first` is called when a report arrives and none was unread.

        After the first step, that call waits for `interval` tokens, or for another report.
        """
        self._on_first = on_first
        self._interval = interval
        self._least_tokens = 0
        self._is_gathering = False
        self._reader: Callable[[list[int]], bool] | None = None
        self.unread: list[Report] = []

    def offer_ids_to(self, reader: Callable[[list[int]], bool]) -> None:
        """It gets what `put_ids` brings, until it declines some, or any report has to wait."""
        if not self.unread and self._interval <= 1:
            self._reader = reader

    def stop_offering(self) -> None:
        self._reader = None

    def put_ids(self, ids: list[int]) -> None:
        """For a step that has only ids, from an engine with no later step at hand.

        It may be read, and the job aborted, before this returns.
        """
        if not (self._reader and self._reader(ids)):
            self.put(Step(ids))

    def put(self, report: Report) -> None:
        unread, self._reader = self.unread, None
        if not unread:
            unread.append(report)
            if self._interval <= 1:
                self._on_first()
                return
            self._is_gathering = True
        elif (
            isinstance(report, Step)
            and isinstance(newest := unread[-1], Step)
            and len(newest.token_ids) < (MAX_MERGED_SCORES if report.scores else _MAX_MERGED_TOKENS)
        ):
            newest.token_ids = [*newest.token_ids, *report.token_ids]
            newest.ending = report.ending
            if report.scores:
                newest.scores = [*newest.scores, *report.scores]
        else:
            unread.append(report)
        if self._is_gathering and (
            len(unread) > 1
            or not isinstance(unread[0], Step)
            or len(unread[0].token_ids) >= self._least_tokens
        ):
            self._is_gathering, self._least_tokens = False, self._interval
            self._on_first()


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """The fields of `EngineInfo` in the protos, which explain them."""

    version: str
    dtype: str
    logprobs_mode: str = "raw_logprobs"
    world_size: int = 1
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    max_loras: int = 0
    max_lora_rank: int = 0
    max_cpu_loras: int = 0
    weight_transfer_backend: str = ""
    preserved_parameters: Sequence[str] = ()
    kv_event_sources: str = "{}"


class Engine(Protocol):
    """What every engine has. Each kind of work that an engine may do is a protocol below."""

    name: str
    facts: EngineFacts
    context_length: int
    vocab_size: int
    """The size of the model's embedding table, which may differ from the tokenizer's."""

    @property
    def missing(self) -> Missing:
        """The capabilities that depend on the engine, such as PRIORITY, and that this one lacks."""

    @property
    def heartbeat(self) -> int:
        """A count that rises when the engine works without output, as when it compiles."""

    @property
    def active_jobs(self) -> int:
        """The jobs that were submitted and have not finished, whether they wait or run."""

    @property
    def is_dead(self) -> bool: ...

    def begin(self) -> None:
        """Called on the event loop before the first job. Loading was done on another thread."""

    def close(self) -> None:
        """Stops the engine and any processes of its own."""


class AdapterHost(Protocol):
    """The part of an engine that holds LoRA adapters."""

    removal_obstacle: str
    """Why no adapter can be unloaded or replaced, or an empty string."""

    def stage(self, name: str, number: int, source: str) -> Adapter:
        """Checks an adapter's files, and copies them to a folder that is then the caller's.

        It blocks. A bad adapter is an InvalidRequestError.
        """

    async def add(self, adapter: Adapter) -> None:
        """If this raises, the engine is as it was."""

    async def remove(self, adapter: Adapter) -> None:
        """No job uses the adapter any more."""


class WeightControl(Protocol):
    """The part of an engine that stands still, and takes new weights. One call runs at a time."""

    shares_cache: bool
    """Whether other servers, which may have other weights, use the same store of prefixes."""

    async def freeze(self, clear_caches: bool) -> None:
        """Returns once every step so far is in its outbox, and no more will come.

        `clear_caches` drops all that was computed with the weights, also for the jobs that run.
        """

    async def catch_up(self) -> None:
        """After any worker's `freeze`, returns once this one's steps are in their outboxes too."""

    async def thaw(self) -> None: ...

    async def reset_prefix_cache(self, running: bool, external: bool) -> bool:
        """Returns False, having done nothing, if jobs hold the cache and `running` is False.

        `external` also empties the store of a KV connector.
        """

    def check(self, path: str) -> Checkpoint:
        """It blocks. A folder that does not fit the model is an InvalidRequestError."""

    async def load(self, weights: Checkpoint) -> None:
        """The engine is frozen. If this raises, its weights may be mixed."""


class Colocation(Protocol):
    """The part of an engine that shares GPUs with a trainer: see SLEEP and TRANSFER_WEIGHTS."""

    async def sleep(self, discard_weights: bool) -> None:
        """The engine is frozen, and has no jobs."""

    async def wake(self, parts: Sequence[str]) -> None:
        """The engine is thawed once all its parts are awake."""

    async def connect(self, init_info: dict[str, Any]) -> None: ...

    async def disconnect(self) -> None: ...

    @property
    def transfers_patches(self) -> bool:
        """Whether a transfer has only the values that changed, and so mends no broken weights."""

    async def start_transfer(self) -> None: ...

    async def receive(self, update_info: Any) -> None: ...

    def transfer_problem(self) -> str:
        """Why what has been received is not the whole model, or an empty string."""

    async def finish_transfer(self) -> None: ...


@runtime_checkable
class Pooler(Engine, Protocol):
    """An engine that makes one vector of each input."""

    pooling: Pooling
    dimensions: int

    async def pool(self, job: PoolingJob) -> Vector:
        """The whole vector, or the scores, not yet normalized. Cancelling aborts the job."""


@runtime_checkable
class Transcriber(Engine, Protocol):
    """An engine that generates tokens while it listens to a clip."""

    speech: Speech

    async def transcribe(self, job: Job, samples: Vector) -> Step:
        """All the job's tokens, for mono samples at the model's rate. Cancelling aborts the job."""


class Generator(Engine, Protocol):
    """An engine that generates tokens."""

    max_logprobs: int
    batch_size: int
    """How many sequences it runs at once, over all its devices."""
    takes_packed_ids: bool
    """Whether a prompt's ids may be an array of 32-bit numbers, in place of a list."""
    image_processor: ImageProcessor | None
    """Makes the features that this engine wants with an image. None if it takes no images."""
    adapters: AdapterHost | None
    colocation: Colocation | None

    @property
    def weights(self) -> WeightControl: ...

    @property
    def keys_of_a_decode(self) -> tuple[str, ...]:
        """What its connector needs in a `kv_transfer` that has `do_remote_prefill`."""

    def decline_transfer(self, params: dict[str, Any], routing: Routing) -> None:
        """Tells a prefill server that no job will fetch its cache. Only with KV_TRANSFER."""

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        """Submits a job. Its steps go to the outbox, up to a stop id or `max_tokens` ids.

        A failure of this job alone is an InternalError, and one of the whole engine is an
        UnavailableError. Either is raised here, or put in the outbox later.
        """


AnyEngine = Generator | Pooler | Transcriber
