"""Embeds or scores the waiting inputs in padded batches, on one thread."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from tokenwire.errors import InternalError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import PoolingJob
from tokenwire_server.checkpoint import read_json
from tokenwire_server.checkpoint.pooling import Pooling
from tokenwire_server.engines.base import Vector
from tokenwire_server.engines.torch.loading import facts_of
from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)

_BATCH_TOKENS = 4096  # With padding. It bounds memory, and the wait of a call that comes next.


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1.0, len(states) + 1)
    return weights @ states / weights.sum()


# Each takes the states of one input's tokens.
_POOL: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class _Waiting(NamedTuple):
    job: PoolingJob
    result: asyncio.Future[Vector]


class TorchPooler:
    name = "torch"
    heartbeat = 0
    is_dead = False

    def __init__(self, model: Any, pooling: Pooling, context_length: int) -> None:
        self.pooling = pooling
        self.context_length = context_length
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.facts = facts_of(model)
        self.missing: dict[Capability, str] = {}
        self.active_jobs = 0
        self._model = model
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "torch-pooler")
        try:
            self._head = _last_token_head(model, pooling)
            self._dense = torch.nn.Sequential(*map(_dense_layer, pooling.dense))
            self.dimensions = len(self._run([PoolingJob([0])])[0])
        except Exception as error:
            raise StartupError(f"The torch engine cannot run it: {one_line(error)}") from None

    async def pool(self, job: PoolingJob) -> Vector:
        self._waiting.append(waiting := _Waiting(job, asyncio.get_running_loop().create_future()))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self.active_jobs += 1
        try:
            return await waiting.result
        finally:
            self.active_jobs -= 1

    def begin(self) -> None:
        """Nothing to start: the first job starts the task that runs batches."""

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _work(self) -> None:
        while batch := self._take_batch():
            try:
                jobs = [entry.job for entry in batch]
                vectors = await asyncio.wrap_future(self._thread.submit(self._run, jobs))
            except Exception:
                log.exception("The torch engine failed on a batch")
                vectors = []
            for index, entry in enumerate(batch):
                if entry.result.done():
                    continue
                if vectors:
                    entry.result.set_result(vectors[index])
                else:
                    entry.result.set_exception(InternalError("the engine failed on this request"))
            await asyncio.sleep(0)  # The callers submit their next inputs now.

    def _take_batch(self) -> list[_Waiting]:
        """The most urgent input, and others of about its length, so that little is padding."""
        waiting = [entry for entry in self._waiting if not entry.result.done()]
        waiting.sort(key=lambda entry: entry.job.priority)
        batch: list[_Waiting] = []
        self._waiting = []
        for entry in waiting:
            longest = len(waiting[0].job.ids) * 5 // 4 + 8
            fits = longest // 2 <= len(entry.job.ids) + 4 and len(entry.job.ids) <= longest
            has_room = (len(batch) + 1) * longest <= _BATCH_TOKENS
            (batch if not batch or (fits and has_room) else self._waiting).append(entry)
        return batch

    @torch.inference_mode()
    def _run(self, jobs: list[PoolingJob]) -> list[Vector]:
        model, lengths = self._model, torch.tensor([len(job.ids) for job in jobs])
        positions = torch.arange(int(lengths.max()))
        padding = getattr(model.config, "pad_token_id", None) or 0
        ids = [job.ids + [padding] * (len(positions) - len(job.ids)) for job in jobs]
        inputs = {"input_ids": torch.tensor(ids), "attention_mask": positions < lengths[:, None]}
        if any(job.second_type_from is not None for job in jobs):
            starts = torch.tensor([job.second_type_from or len(positions) for job in jobs])
            inputs["token_type_ids"] = positions >= starts[:, None]
        inputs = {name: tensor.long().to(model.device) for name, tensor in inputs.items()}
        if self._head:
            states = model.base_model(**inputs, use_cache=False).last_hidden_state
            last = states[torch.arange(len(jobs)), lengths - 1]
            return list(self._head(last).float().cpu().numpy())
        output = model(**inputs)
        if self.pooling.task != "embed":
            return list(output.logits.float().cpu().numpy())
        states, pool = output.last_hidden_state.float().cpu(), _POOL[self.pooling.mode]
        pooled = torch.stack([pool(row[:n]) for row, n in zip(states, lengths, strict=True)])
        return list(self._dense(pooled).numpy())


def _last_token_head(model: Any, pooling: Pooling) -> Callable[[Any], torch.Tensor] | None:
    """For a decoder. Its own class finds the last token by a padding id, which many lack."""
    if not (pooling.pair_prompt and pooling.pair_prompt.answers):
        return getattr(model, "score", None)
    *wrong, right = model.get_output_embeddings().weight[list(pooling.pair_prompt.answers.values())]
    row = right.float() - sum(each.float() for each in wrong)
    return lambda states: states.float() @ row[:, None]


def _dense_layer(folder: Path) -> torch.nn.Module:
    config = read_json(folder / "config.json")
    if (path := folder / "model.safetensors").is_file():
        weights = load_file(path)
    else:
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    linear = torch.nn.Linear(
        config["in_features"], config["out_features"], config.get("bias", True)
    )
    linear.load_state_dict(
        {name.removeprefix("linear."): tensor for name, tensor in weights.items()}
    )
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    return torch.nn.Sequential(linear, getattr(torch.nn, activation)())
