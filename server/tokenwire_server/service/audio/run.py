"""The steps of one call to transcribe, from its checked request to its last chunk."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable

from tokenwire.v1.audio_pb2 import Segment, TranscribeChunk
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.audio.clips import Clip
from tokenwire_server.chat.job import Job, Step
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.threads import Pool, Threads
from tokenwire_server.service.audio.plan import CLIPS_AT_ONCE, SpeechPlan
from tokenwire_server.service.audio.segments import read_segments
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.state.shared import SharedState

Send = Callable[[TranscribeChunk], Awaitable[None]]

_SHORTEST_TO_HALVE = 4  # Seconds.
_MOST_COMPRESSIBLE = 2.4  # By this ratio, Whisper's authors tell a text that repeats itself.


async def transcribe(
    plan: SpeechPlan, send: Send, call: OpenCall, shared: SharedState, threads: Threads
) -> None:
    memory, admission = call.caller.memory, shared.admission
    with call.queue_wait:
        cost, credit = costs.decoding_audio(memory.size_of(plan.request))
        await threads.run(Pool.AUDIO, plan.prepare, memory.preparation, cost, credit)
    run = _Run(plan, call, shared)
    if at_once := min(len(plan.clips), admission.most_at_once, CLIPS_AT_ONCE):
        with admission.admit(at_once, memory) as places:
            with call.queue_wait:
                await places.take(plan.priority)
            places.note_submitted()
            with call.engine_wait:
                await run.send_segments(at_once, send)
    await send(run.chunk(usage=run.usage()))


class _Run:
    def __init__(self, plan: SpeechPlan, call: OpenCall, shared: SharedState) -> None:
        self._plan = plan
        self._shared = shared
        self._counts = call.fields
        self._counts |= {"prompt_tokens": 0, "completion_tokens": 0}

    def usage(self) -> Usage:
        read, written = self._counts["prompt_tokens"], self._counts["completion_tokens"]
        return Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)

    def chunk(self, segment: Segment | None = None, usage: Usage | None = None) -> TranscribeChunk:
        plan = self._plan
        return TranscribeChunk(
            model=plan.model.facts.name,
            language=plan.language,
            duration=plan.duration,
            segment=segment,
            usage=usage,
        )

    async def send_segments(self, at_once: int, send: Send) -> None:
        """The clips run side by side, and are sent in order."""
        plan, turns = self._plan, asyncio.Semaphore(at_once)
        if not plan.language:
            (detected,) = (await self._run(plan.detecting_job(), plan.clips[0])).token_ids
            plan.language = next(k for k, i in plan.speech.language_ids.items() if i == detected)

        async def in_turn(clip: Clip) -> list[Segment]:
            async with turns:
                return await self._segments_of(clip)

        tasks = [asyncio.create_task(in_turn(clip)) for clip in plan.clips]
        try:
            for task in tasks:
                for segment in await task:
                    await send(self.chunk(segment))
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Only the first failure is reported.

    async def _segments_of(self, clip: Clip) -> list[Segment]:
        if clip.is_silent:
            return []
        plan = self._plan
        step = await self._run(plan.transcribing_job(), clip)
        tokenizer, is_timed = plan.model.tokenizer, plan.request.timestamps
        segments, rest = read_segments(step, clip, plan.speech, tokenizer, is_timed)
        text = "".join(segment.text for segment in segments).encode()
        is_cut_off = step.token_ids[-1] != plan.speech.end_id
        repeats = len(text) > _MOST_COMPRESSIBLE * len(zlib.compress(text))
        # Either way some speech is missing: there was no room for it, or the model got stuck.
        if (is_cut_off or repeats) and clip.seconds > _SHORTEST_TO_HALVE:
            first, second = clip.halves()
            return await self._segments_of(first) + await self._segments_of(second)
        return segments + (await self._segments_of(rest) if rest else [])

    async def _run(self, job: Job, clip: Clip) -> Step:
        step = await self._plan.engine.transcribe(job, clip.as_floats())
        self._shared.lifecycle.steps += 1
        for kind, ids in (("prompt", job.prompt.ids), ("completion", step.token_ids)):
            self._shared.metrics.tokens[kind] += len(ids)
            self._counts[f"{kind}_tokens"] += len(ids)
        return step
