"""Moves a run's output to a transport's sink, however fast or slow its reader is.

Steps are read when the sink can take more, so tokens that arrive meanwhile share one part. If the
reader stays blocked, they are read into a backlog, so that stop strings still end the choices.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic

from tokenwire.errors import TokenwireError
from tokenwire_server.intake.memory import costs
from tokenwire_server.output.reply import Delta
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.run import EngineRun, RunningJob
from tokenwire_server.service.generation.scheduler import ChunkScheduler
from tokenwire_server.service.generation.slow_readers import Backlog
from tokenwire_server.service.reply_parts import Chunk, ReplyPart, Sink
from tokenwire_server.service.state.interruption import Interruptible
from tokenwire_server.service.state.open_call import OpenCall


class Delivery(Generic[Chunk]):
    def __init__(
        self,
        run: EngineRun,
        encoder: Encoder[Chunk],
        sink: Sink[Chunk],
        call: OpenCall,
        scheduler: ChunkScheduler,
        client_timeout: float,
    ) -> None:
        self._run = run
        self._encoder: Encoder[Chunk] = encoder
        self._sink: Sink[Chunk] = sink
        self._call = call
        self._scheduler = scheduler
        self._backlog: Backlog[Chunk] = Backlog(client_timeout)
        self._wake_up: asyncio.Future[None] | None = None  # Set while the task has nothing to do.
        self._writing = Interruptible()
        self._is_awaiting_write = False
        self._fills_backlog = False
        self._is_scheduled = False
        self._has_read_all = False

    async def send_all(self, on_thread: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
        """The call's own task. It sleeps for as long as the sink takes each part at once."""
        backlog, loop = self._backlog, asyncio.get_running_loop()
        while not self._has_read_all:
            try:
                with self._call.engine_wait:
                    self._wake_up, self._fills_backlog = loop.create_future(), False
                    self.schedule()
                    await self._wake_up
            except TokenwireError:
                if not backlog.parts:  # Otherwise they go first, and the next wait fails again.
                    raise
            finally:
                self._wake_up = None
            with self._writing:
                while backlog.parts:
                    if (part := backlog.take()).prompt_scores:
                        await on_thread(partial(self._encoder.add_prompt_scores, part))
                    self._is_awaiting_write = True
                    await self._sink.write(part)
                    self._is_awaiting_write = False
                    if backlog.parts:  # A long backlog must not keep the event loop to itself.
                        await asyncio.sleep(0)

    def schedule(self) -> None:
        """Has the run's reports read soon, if there are any and they are wanted."""
        if (self._wake_up or self._fills_backlog) and self._run.ready and not self._is_scheduled:
            self._is_scheduled = True
            self._scheduler.enqueue(self._read)

    def check_reader_and_memory(self, cost: costs.ReplyCost, generated: int, now: float) -> None:
        backlog = self._backlog
        backlog.unread_size = self._run.unread_reports * cost.unread_report
        try:
            if self._is_awaiting_write:
                backlog.check_blocked_reader(now)
            size = cost.while_generating(generated, backlog.size)
            self._call.caller.memory.reply.raise_now(size, costs.STREAM_LEEWAY)
        except TokenwireError as failure:
            backlog.clear()
            self._fail(failure)
            self._writing.interrupt(failure)
        else:
            self._fills_backlog = self._is_awaiting_write
            self.schedule()

    def _read(self) -> None:
        self._is_scheduled = False
        run, backlog = self._run, self._backlog
        wake_up = None if not self._wake_up or self._wake_up.done() else self._wake_up
        if not wake_up and (backlog.is_full or not self._fills_backlog):
            return
        try:
            while run.ready and self._read_one(task_is_idle=bool(wake_up)):
                pass
        except BaseException as error:  # A Rust library's panic is not an Exception.
            self._fail(self._call.public(error))
            return
        if wake_up and (backlog.parts or self._has_read_all):
            self._wake_up = None
            wake_up.set_result(None)
        if not run.ready:
            # Until the next check, steps merge. A part for each token would take twice the memory
            # that is counted for it, and freeing so many would hold up the event loop for seconds.
            self._fills_backlog = False
        else:
            self.schedule()

    def _read_one(self, task_is_idle: bool) -> bool:
        """Says whether the next report may follow at once: this one was cheap, and is sent."""
        if not (news := self._run.read()):
            return True
        delta, job = news
        may_go_on = self._send(delta, job, task_is_idle)
        if delta.finish:
            self._has_read_all = not self._run.has_jobs
        elif may_go_on and delta.events and job.choice.has_fast_path:
            job.outbox.offer_ids_to(partial(self._read_at_once, job))
        return may_go_on

    def _send(self, delta: Delta, job: RunningJob, task_is_idle: bool) -> bool:
        """Says whether the sink has taken all of it, and none of its parts had details."""
        may_go_on, backlog = task_is_idle, self._backlog
        for part in self._encoder.encode(delta, job.weights_version):
            may_go_on = may_go_on and part.details is None
            is_next = task_is_idle and not backlog.parts
            if not (is_next and not part.prompt_scores and self._sink.try_write(part)):
                backlog.add(part, is_next)
                may_go_on = False
        return may_go_on

    def _read_at_once(self, job: RunningJob, ids: list[int]) -> bool:
        """Sends a step as it arrives, which spares it the outbox, the scheduler and the encoder.

        The job's last step needed no details, and no other report has come since. So one that
        cannot end the reply needs none either. It declines any other step, and reads nothing.
        """
        if not (wake_up := self._wake_up) or wake_up.done():
            return False
        try:
            if (events := job.choice.feed_middle(ids)) is None:
                return False
            self._run.count_step(job, len(ids))
            if len(events) != 1 or not self._sink.try_write(ReplyPart(job.choice.index, events)):
                self._send(Delta(job.choice.index, events, ids), job, task_is_idle=True)
                if self._backlog.parts:
                    self._wake_up = None
                    wake_up.set_result(None)
        except BaseException as error:
            self._fail(self._call.public(error))
        return True

    def _fail(self, failure: TokenwireError) -> None:
        self._call.engine_wait.interrupt(failure)
        self._run.stop()
