"""The kinds of model. Each has a task, which owns the engine and says what the model offers."""

import asyncio
from dataclasses import asdict
from typing import ClassVar

import numpy as np

from tokenwire.v1.model_pb2 import EngineInfo, Model, PoolingInfo
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.chat.job import Job, PoolingJob, Sampling, Step
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.engines.base import AnyEngine, Engine, Generator, Outbox, Pooler, Transcriber
from tokenwire_server.prompts.raw.passages import PassageEncoder
from tokenwire_server.tokenizers.base import Tokenizer


class Task:
    """The task of a server that has no engine, and the base class of all others."""

    name: ClassVar[str] = ""
    offers: ClassVar[frozenset[Capability]] = frozenset()
    """What a model of this kind can do, unless its engine lacks it."""
    engine: Engine | None = None

    @property
    def explanation(self) -> str:
        """Tells a caller why the calls of other tasks are refused."""
        if not self.engine:
            return "the server runs with --engine none"
        return f"this model's task is to {self.name}"

    @property
    def missing(self) -> Missing:
        of_other_tasks = dict.fromkeys(_OFFERED_BY_ANY - self.offers, self.explanation)
        return {**of_other_tasks, **(self.engine.missing if self.engine else {})}

    def describe(self, model: Model) -> None:
        """Adds what GetModel says of the task and its engine."""
        model.task, model.engine = self.name, self.engine.name if self.engine else "none"
        if self.engine:
            model.context_length = self.engine.context_length
            model.engine_info.CopyFrom(EngineInfo(**asdict(self.engine.facts)))

    async def probe(self) -> bool:
        """Gives the engine the smallest possible job, and says whether it answered."""
        return False


class GenerateTask(Task):
    name = "generate"
    offers = frozenset(
        {
            Capability.CHAT,
            Capability.COMPLETIONS,
            Capability.STRUCTURED_OUTPUT,
            Capability.PRIORITY,
            Capability.ADAPTERS,
            Capability.UPDATE_WEIGHTS,
            Capability.TRANSFER_WEIGHTS,
            Capability.SLEEP,
            Capability.PAUSE,
            Capability.KV_TRANSFER,
            Capability.SAMPLING_MASK,
            Capability.ROUTED_EXPERTS,
        }
    )
    engine: Generator

    def __init__(self, engine: Generator) -> None:
        self.engine = engine

    def describe(self, model: Model) -> None:
        super().describe(model)
        model.limits.max_logprobs = self.engine.max_logprobs

    async def probe(self) -> bool:
        has_report = asyncio.Event()
        outbox = Outbox(has_report.set)
        await self.engine.start(Job(Prompt([0]), Sampling(max_tokens=1, top_k=1)), outbox)
        await has_report.wait()
        return isinstance(outbox.unread[0], Step)


class PoolingTask(Task):
    """The base of the tasks whose engine makes one vector of each input."""

    engine: Pooler

    def __init__(self, engine: Pooler, tokenizer: Tokenizer) -> None:
        self.engine = engine
        self.passages = PassageEncoder(tokenizer, engine.pooling.lower_case)

    def describe(self, model: Model) -> None:
        super().describe(model)
        pooling = self.engine.pooling
        info = PoolingInfo(
            mode=pooling.mode,
            normalized=pooling.normalized,
            dimensions=self.engine.dimensions,
            can_shorten=pooling.can_shorten,
            trained_dimensions=pooling.trained_dimensions,
            prompts=pooling.prompts,
            default_prompt_name=pooling.default_prompt_name,
            labels=pooling.labels,
        )
        model.pooling.CopyFrom(info)

    async def probe(self) -> bool:
        await self.engine.pool(PoolingJob([0]))
        return True


class EmbedTask(PoolingTask):
    name = "embed"
    offers = frozenset({Capability.EMBED, Capability.PRIORITY})


class RerankTask(PoolingTask):
    name = "rerank"
    offers = frozenset({Capability.RERANK, Capability.CLASSIFY, Capability.PRIORITY})

    @property
    def missing(self) -> Missing:
        """An encoder with one output may as well have been trained to score single texts."""
        if self.engine.pooling.labels:
            return super().missing
        return {**super().missing, Capability.CLASSIFY: self.explanation}


class ClassifyTask(PoolingTask):
    name = "classify"
    offers = frozenset({Capability.CLASSIFY, Capability.PRIORITY})

    @property
    def missing(self) -> Missing:
        if len(self.engine.pooling.labels) > 1:
            return super().missing
        why = f"{self.explanation}; a reranker needs its prompt as --chat-template"
        return {**super().missing, Capability.RERANK: why}


class TranscribeTask(Task):
    name = "transcribe"
    offers = frozenset({Capability.TRANSCRIBE, Capability.PRIORITY})
    engine: Transcriber

    def __init__(self, engine: Transcriber) -> None:
        self.engine = engine

    async def probe(self) -> bool:
        job = Job(Prompt([self.engine.speech.start_id]), Sampling(max_tokens=1, temperature=0))
        await self.engine.transcribe(job, np.zeros(self.engine.speech.rate, np.float32))
        return True


_POOLING_TASKS = {task.name: task for task in (EmbedTask, RerankTask, ClassifyTask)}
_OFFERED_BY_ANY = GenerateTask.offers.union(
    TranscribeTask.offers, *(task.offers for task in _POOLING_TASKS.values())
)


def task_for(engine: AnyEngine, tokenizer: Tokenizer) -> Task:
    """The checkpoint has decided which kind of engine was loaded."""
    if isinstance(engine, Pooler):
        return _POOLING_TASKS[engine.pooling.task](engine, tokenizer)
    return TranscribeTask(engine) if isinstance(engine, Transcriber) else GenerateTask(engine)
