"""An engine that emits what a test tells it to, for outputs that a small model cannot produce.

`python -m tests.support.scripted serve ...` is the real command with this engine in it.
"""

import asyncio
import os
from copy import copy
from dataclasses import replace
from functools import partialmethod

from tokenwire import InvalidRequestError
from tokenwire_server.app.loading import loader
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Score, Step
from tokenwire_server.cli import main
from tokenwire_server.engines.base import EngineFacts

HANG = object()
_MISSING = (
    *(Capability.ADAPTERS, Capability.KV_TRANSFER),
    *(Capability.SAMPLING_MASK, Capability.ROUTED_EXPERTS),
)


class ScriptedWeights:
    """Records what it is asked to do. The path "unfit" is refused, and "broken" fails to load."""

    shares_cache = transfers_patches = False

    def __init__(self):
        self.calls = []
        self.lacking = ""
        self.is_frozen = False
        self.may_load = True

    async def freeze(self, clear_caches):
        self.is_frozen = True
        self.calls.append("freeze and clear" if clear_caches else "freeze")

    async def catch_up(self):
        pass

    async def thaw(self):
        self.is_frozen = False
        self.calls.append("thaw")

    def check(self, path):
        if path == "unfit":
            raise InvalidRequestError("does not fit", field="path")
        return path

    async def load(self, weights):
        self.calls.append(f"load {weights}")
        while not self.may_load:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if weights == "broken":
            raise OSError("the disk went away")

    async def _record(self, name, *arguments):
        self.calls.append(" ".join([name, *map(str, arguments)]))
        if arguments == ({"broken": True},):
            raise RuntimeError("NCCL error")

    async def reset_prefix_cache(self, running, external):
        self.calls.append("reset" + " running" * running + " external" * external)
        return True

    def transfer_problem(self):
        return self.lacking

    sleep = partialmethod(_record, "sleep")
    wake = partialmethod(_record, "wake")
    connect = partialmethod(_record, "connect")
    disconnect = partialmethod(_record, "disconnect")
    start_transfer = partialmethod(_record, "start")
    receive = partialmethod(_record, "receive")
    finish_transfer = partialmethod(_record, "finish")


class ScriptedEngine:
    name = "scripted"
    facts = EngineFacts(version="0", dtype="float32")
    max_logprobs = 20
    batch_size = 32
    heartbeat = 0
    takes_packed_ids = False
    keys_of_a_decode = ()
    image_processor = None
    adapters = None

    def __init__(self, tokenizer, context_length=8192):
        self.context_length = context_length
        self.vocab_size = tokenizer.vocab_size + 24  # Models pad their vocabularies.
        self.missing = dict.fromkeys(_MISSING, "it is scripted")
        self.declined = []
        self.is_dead = False
        self.weights = self.colocation = ScriptedWeights()
        self.jobs = []
        self.steps_taken = 0
        self.pace = 0.005
        self.script_pace = 0
        self.tokens_per_step = 1
        self.waits_for_reader = True
        """Unlike a real engine it waits, so that a test knows which steps are merged."""
        self.script = None
        """Lists of ids, Steps, tuples of those to give at once, errors to raise or HANG.

        None: one word, over and over.
        """
        self.script_for = None
        """If set, a function that gives each job its script."""
        self._tasks = set()
        self._word = tokenizer.encode_text(" 1")[-1]

    @property
    def active_jobs(self):
        return len(self._tasks)

    async def start(self, job, outbox):
        self.jobs = [*self.jobs[-99:], job]
        self._tasks.add(task := asyncio.create_task(self._play(job, outbox)))

        def abort():
            task.cancel()
            self._tasks.discard(task)

        return abort

    def decline_transfer(self, params, routing):
        self.declined.append(params)

    def _words(self, count):
        for done in range(0, count, self.tokens_per_step):
            yield [self._word] * min(self.tokens_per_step, count - done)

    async def _play(self, job, outbox):
        if self.script_for:
            self.script = self.script_for(job)
        try:
            for item in (
                self._words(job.sampling.max_tokens) if self.script is None else self.script
            ):
                await asyncio.sleep(self.pace if self.script is None else self.script_pace)
                while self.weights.is_frozen:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
                self.steps_taken += 1
                if item is HANG:
                    await asyncio.Event().wait()
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, list) and job.sampling.logprobs is None:
                    outbox.put_ids(item)
                else:
                    for step in item if isinstance(item, tuple) else [item]:
                        outbox.put(copy(step) if isinstance(step, Step) else _step(step, job))
                if not outbox.unread:
                    await asyncio.sleep(0)  # What was read at once is sent in the next pass.
                while outbox.unread and self.waits_for_reader:  # noqa: ASYNC110
                    await asyncio.sleep(0)
            outbox.put(None)
        except Exception as error:
            outbox.put(error)

    def begin(self):
        pass

    def close(self):
        pass


def _step(ids, job):
    if job.sampling.logprobs is None:
        return Step(ids)
    tops = ([(i + n, -0.5 - n) for n in range(job.sampling.logprobs)] for i in ids)
    return Step(ids, [Score(i, -0.5, top) for i, top in zip(ids, tops, strict=True)])


def _load_with_scripted_engine(settings, flags, slot=None, load=loader.load_model):
    model = load(replace(settings, engine="none"), flags)
    engine = ScriptedEngine(model.tokenizer, int(os.environ.get("SCRIPTED_CONTEXT", 8192)))
    engine.waits_for_reader = False
    engine.pace = float(os.environ.get("SCRIPTED_PACE", engine.pace))
    engine.tokens_per_step = int(os.environ.get("SCRIPTED_STEP", 1))
    return model.with_engine(engine)


if __name__ in ("__main__", "__mp_main__"):  # The second is its name in a worker.
    loader.load_model = _load_with_scripted_engine
if __name__ == "__main__":
    main()
