"""One thread that prefills each new job alone and then decodes all jobs together."""

import asyncio
import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from llguidance import LLMatcher

from tokenwire.errors import InternalError, TokenwireError, UnavailableError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Routing, Score, Step
from tokenwire_server.engines.base import Abort, AdapterHost, Colocation, Outbox, Report
from tokenwire_server.engines.torch.batch import CACHE, Batch
from tokenwire_server.engines.torch.images import image_arguments, position_shift
from tokenwire_server.engines.torch.loading import facts_of
from tokenwire_server.engines.torch.sampling import Sampler, score
from tokenwire_server.engines.torch.weights import TorchWeights
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.guidance import guidance_tokenizer
from tokenwire_server.weights.updates import UpdateChecker

log = logging.getLogger(__name__)

_ONLY_IN_VLLM = (
    Capability.TRANSFER_WEIGHTS,
    Capability.SLEEP,
    Capability.KV_TRANSFER,
    Capability.SAMPLING_MASK,
    Capability.ROUTED_EXPERTS,
)
_MAX_RUNNING = 32
_PREFILL_CHUNK = 256  # Bounds the memory of a long prompt, and the wait for its cancellation.


class _Sequence:
    """A job, as shared by the event loop and the engine's thread."""

    sampler: Sampler

    def __init__(self, job: Job, outbox: Outbox) -> None:
        self.job = job
        self.done = False
        self.generated: list[int] = []
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()

    def send(self, report: Report) -> None:
        if not isinstance(report, Step):
            self.done = True
        with suppress(RuntimeError):  # The loop has closed, so nobody is reading.
            self._loop.call_soon_threadsafe(self._outbox.put, report)

    def abort(self) -> None:
        self.done = True


class TorchEngine:
    name = "torch"
    max_logprobs = 20
    batch_size = _MAX_RUNNING
    heartbeat = 0
    takes_packed_ids = False
    keys_of_a_decode: tuple[str, ...] = ()
    adapters: AdapterHost | None = None
    colocation: Colocation | None = None

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        context_length: int,
        updates: UpdateChecker,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.image_processor = image_processor
        self.facts = facts_of(model)
        self.context_length = context_length
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.missing = {
            Capability.ADAPTERS: "the torch engine has no LoRA; use vLLM, or merge the adapter",
            **dict.fromkeys(_ONLY_IN_VLLM, "only vLLM has it"),
        }
        if updates.obstacle:
            self.missing[Capability.UPDATE_WEIGHTS] = updates.obstacle
        self.weights = TorchWeights(model, updates, self._freeze, self._thaw)
        self._model = model
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._changed = threading.Condition()
        self._waiting: list[_Sequence] = []
        self._batches: list[Batch[_Sequence]] = []
        self._closing = False
        self._frozen = False
        self._working = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="torch-engine", daemon=True)
        self._thread.start()

    @property
    def active_jobs(self) -> int:
        rows = [*self._waiting, *(row for batch in self._batches for row in batch.rows)]
        return len(rows) - self._frozen * sum(row.done for row in rows)  # Kept until a thaw.

    @property
    def is_dead(self) -> bool:
        return not self._thread.is_alive()

    @property
    def _running(self) -> int:
        return sum(len(batch.rows) for batch in self._batches)

    def decline_transfer(self, params: dict[str, Any], routing: Routing) -> None:
        """It lacks KV_TRANSFER, so there is nobody to tell."""

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        sequence = _Sequence(job, outbox)
        with self._changed:
            if self._closing:
                raise UnavailableError("the engine has stopped")
            self._waiting.append(sequence)
            self._changed.notify()
        return sequence.abort

    def begin(self) -> None:
        """Nothing to start: the engine's thread runs already."""

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(timeout=10)

    def _freeze(self, clear_caches: bool) -> None:
        self._frozen = True
        with self._working, self._changed:
            if clear_caches:  # Running jobs are prefilled again, with what they have generated.
                self._waiting[:0] = [row for batch in self._batches for row in batch.rows]
                self._batches = []

    def _thaw(self) -> None:
        with self._changed:
            self._frozen = False
            self._changed.notify()

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                while not self._closing:
                    with self._changed:
                        self._changed.wait_for(self._has_work)
                    with self._working:
                        if not self._frozen:
                            self._iterate()
        finally:
            with self._changed:
                self._closing = True
            for sequence in [*self._waiting, *(row for b in self._batches for row in b.rows)]:
                sequence.send(UnavailableError("the engine has stopped"))

    def _has_work(self) -> bool:
        return self._closing or (not self._frozen and bool(self._waiting or self._batches))

    def _iterate(self) -> None:
        with self._changed:
            self._waiting = [sequence for sequence in self._waiting if not sequence.done]
            new_job = min(self._waiting, key=lambda s: s.job.priority, default=None)
        # One new_job at a time, so that running streams keep moving while a burst is let in.
        if new_job and self._running < _MAX_RUNNING:
            try:
                self._prefill(new_job)
            except Exception as error:
                _fail([new_job], error)
            with self._changed:
                self._waiting.remove(new_job)
        for batch in self._batches:
            batch.keep([index for index, row in enumerate(batch.rows) if not row.done])
            if batch.rows:
                self._decode(batch)
        self._batches = [batch for batch in self._batches if batch.rows]

    def _prefill(self, sequence: _Sequence) -> None:
        job = sequence.job
        if not sequence.generated:
            sequence.sampler = self._sampler_for(job)
        top = None if sequence.generated else job.sampling.prompt_logprobs
        cache, prompt_scores = None, []
        ids, spans, shift = [*job.prompt.ids, *sequence.generated], job.prompt.spans, 0
        # A model matches all its images to their tokens in one pass, so the first goes past them.
        first = spans[-1].end if spans else _PREFILL_CHUNK
        for start, end in pairwise([0, *range(first, len(ids), _PREFILL_CHUNK), len(ids)]):
            if sequence.done or self._closing:
                return
            chunk = ids[start:end]
            if has_images := bool(spans) and not start:
                more = image_arguments(job.prompt, self._model)
            else:  # Left to itself, a model may go by the positions of the last prompt's images.
                positions = torch.arange(start, end, device=self._model.device) + shift
                more = {"position_ids": positions[None]}
            output = self._model(
                input_ids=torch.tensor([chunk], device=self._model.device),
                use_cache=True,
                logits_to_keep=1 if top is None else 0,
                **{CACHE: cache, **more},
            )
            cache = output[CACHE]
            if has_images:
                shift = position_shift(self._model)
            self.heartbeat += 1
            if top is not None:
                following = job.prompt.ids[start + 1 : start + 1 + len(chunk)]
                for logits, token_id in zip(output.logits[0], following, strict=False):
                    prompt_scores.append(score(logits, token_id, top))
        _advance(sequence, output.logits[0, -1].float().cpu(), prompt_scores)
        if not sequence.done:
            batch = Batch(sequence, cache, len(ids), shift)
            if self._batches and batch.can_merge:
                self._merge(batch)
            else:
                self._batches.append(batch)

    def _sampler_for(self, job: Job) -> Sampler:
        grammar = None
        if job.sampling.grammar:
            vocabulary = guidance_tokenizer(self._tokenizer, self.vocab_size, self._eos_ids)
            grammar = LLMatcher(vocabulary, job.sampling.grammar, log_level=0)
        return Sampler(job, self._eos_ids, grammar)

    def _merge(self, batch: Batch[_Sequence]) -> None:
        try:
            self._batches[0].merge(batch)
        except Exception as error:  # Out of memory, with the shared cache half rebuilt.
            _fail(self._batches.pop().rows + batch.rows, error)

    def _decode(self, batch: Batch[_Sequence]) -> None:
        try:
            all_logits = batch.decode(self._model, [row.generated[-1] for row in batch.rows])
        except Exception as error:
            _fail(batch.rows, error)
            return
        self.heartbeat += 1  # A caller may have its tokens gathered, and so read none for long.
        for sequence, logits in zip(batch.rows, all_logits, strict=True):
            try:
                _advance(sequence, logits)
            except Exception as error:
                _fail([sequence], error)


def _advance(
    sequence: _Sequence, logits: torch.Tensor, prompt_scores: Iterable[Score] = ()
) -> None:
    job = sequence.job
    sequence.generated.append(token_id := sequence.sampler.sample(logits))
    count = job.sampling.logprobs
    scores = [] if count is None else [score(logits, token_id, count, job.sampling.scored_ids)]
    sequence.send(Step([token_id], scores, list(prompt_scores)))
    if token_id in job.sampling.stop_ids or sequence.sampler.generated == job.sampling.max_tokens:
        sequence.send(None)


def _fail(sequences: Iterable[_Sequence], error: Exception) -> None:
    if not isinstance(error, TokenwireError):
        log.error("The torch engine failed on a request", exc_info=error)
        error = InternalError("the engine failed on this request")
    for sequence in sequences:
        sequence.send(error)
