"""Runs Whisper on the waiting clips, a batch at a time, on one thread."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoFeatureExtractor

from tokenwire.errors import InternalError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Step
from tokenwire_server.checkpoint.speech import Speech
from tokenwire_server.engines.base import Vector
from tokenwire_server.engines.torch.loading import facts_of
from tokenwire_server.engines.torch.sampling import Sampler, score

log = logging.getLogger(__name__)

_BATCH = 4  # A batch runs to its end, so this also bounds the wait of a call that comes next.


class _Waiting(NamedTuple):
    job: Job
    samples: Vector
    result: asyncio.Future[Step]


class TorchTranscriber:
    name = "torch"
    is_dead = False

    def __init__(self, model: Any, folder: Path, speech: Speech, context_length: int) -> None:
        self.speech = speech
        self.context_length = context_length
        self.vocab_size: int = model.config.vocab_size
        self.facts = facts_of(model)
        self.missing: dict[Capability, str] = {}
        self.active_jobs = self.heartbeat = 0
        self._model = model
        self._extractor: Any = AutoFeatureExtractor.from_pretrained(folder)
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "torch-transcriber")

    async def transcribe(self, job: Job, samples: Vector) -> Step:
        self._waiting.append(_Waiting(job, samples, result := asyncio.Future[Step]()))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self.active_jobs += 1
        try:
            return await result
        finally:
            self.active_jobs -= 1

    def begin(self) -> None:
        """Nothing to start: the first job starts the task that runs batches."""

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _work(self) -> None:
        while batch := self._take_batch():
            try:
                steps = await asyncio.wrap_future(self._thread.submit(self._run, batch))
            except Exception:
                log.exception("The torch engine failed on a batch")
                steps = []
            for index, entry in enumerate(batch):
                if entry.result.done():
                    continue
                if steps:
                    entry.result.set_result(steps[index])
                else:
                    entry.result.set_exception(InternalError("the engine failed on this request"))

    def _take_batch(self) -> list[_Waiting]:
        """The most urgent clip, and others whose prompts are as long, so that none is padded."""
        waiting = [entry for entry in self._waiting if not entry.result.done()]
        waiting.sort(key=lambda entry: entry.job.priority)
        batch: list[_Waiting] = []
        self._waiting = []
        for entry in waiting:
            fits = len(entry.job.prompt.ids) == len(waiting[0].job.prompt.ids)
            (batch if fits and len(batch) < _BATCH else self._waiting).append(entry)
        return batch

    @torch.inference_mode()
    def _run(self, batch: list[_Waiting]) -> list[Step]:
        model, clips = self._model, [entry.samples for entry in batch]
        features = self._extractor(clips, sampling_rate=self.speech.rate, return_tensors="pt")
        heard = model.get_encoder()(features.input_features.to(model.device, model.dtype))
        samplers = [Sampler(entry.job, frozenset(), None) for entry in batch]
        steps, running = [Step([]) for _ in batch], set(range(len(batch)))
        ids, cache = [list(entry.job.prompt.ids) for entry in batch], None
        while running := {row for row in running if not batch[row].result.done()}:
            inputs = torch.tensor(ids, device=model.device)
            output = model(
                encoder_outputs=heard,
                decoder_input_ids=inputs,
                past_key_values=cache,
                use_cache=True,
            )
            logits, cache = output.logits[:, -1].float().cpu(), output.past_key_values
            ids = [row[-1:] for row in ids]  # A row that has ended repeats its last id.
            for row in sorted(running):
                sampling, step = batch[row].job.sampling, steps[row]
                ids[row] = [token_id := samplers[row].sample(logits[row])]
                step.token_ids = [*step.token_ids, token_id]
                if sampling.logprobs is not None:
                    step.scores = [*step.scores, score(logits[row], token_id, sampling.logprobs)]
                if token_id in sampling.stop_ids or len(step.token_ids) == sampling.max_tokens:
                    running.remove(row)
            self.heartbeat += 1
        return steps
