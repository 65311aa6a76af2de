"""The steps of one Chat or Complete call, from its checked request to its last part."""

from functools import partial

from tokenwire_server.intake.memory.costs import ReplyCost
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.intake.threads import Pool
from tokenwire_server.service.generation.delivery import Delivery
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.generation.run import EngineRun
from tokenwire_server.service.generation.scheduler import ChunkScheduler
from tokenwire_server.service.generation.slow_readers import SlowReaderMonitor
from tokenwire_server.service.preparing import Preparer
from tokenwire_server.service.reply_parts import Chunk, Sink
from tokenwire_server.service.requests.truncation import length_to_fit
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.state.shared import SharedState


class Generations:
    def __init__(self, shared: SharedState, preparer: Preparer, client_timeout: float) -> None:
        self._shared = shared
        self._preparer = preparer
        self._client_timeout = client_timeout
        self._scheduler = ChunkScheduler()
        self._monitor = SlowReaderMonitor()

    async def generate(
        self, plan: Plan, encoder: Encoder[Chunk], sink: Sink[Chunk], call: OpenCall
    ) -> None:
        memory, threads = call.caller.memory, self._preparer.threads
        with self._shared.admission.admit(plan.choice_count, memory) as places:
            with call.queue_wait:
                first_batch = await places.take(plan.request.priority)
                cost = await self._prepare(plan, memory, sink.keeps_reply)
            with EngineRun(plan, call, places, self._shared) as run:
                delivery = Delivery(run, encoder, sink, call, self._scheduler, self._client_timeout)
                await run.start(first_batch, delivery.schedule)
                with self._monitor.running(
                    lambda now: delivery.check_reader_and_memory(cost, plan.generated, now)
                ):
                    await delivery.send_all(
                        partial(threads.run, Pool.SLOW_PER_BYTE, lease=memory.reply)
                    )
        if sink.keeps_reply:
            await memory.reply.raise_to(cost.when_sent(plan.generated))

    async def _prepare(self, plan: Plan, memory: CallMemory, keeps_reply: bool) -> ReplyCost:
        """Makes the plan's jobs, and reserves the memory of their reply."""
        image_size = await self._preparer.make_prompts(
            plan.model,
            plan.request,
            memory,
            plan.prepare,
            context_length=length_to_fit(plan.request, plan.engine.context_length),
            needs_grammar=plan.needs_grammar,
            choice_count=plan.choice_count,
        )
        jobs = [choice.job for choice in plan.choices]
        has_limit = plan.request.sampling.HasField("max_tokens")
        cost = ReplyCost(jobs, plan.n, image_size, is_kept=keeps_reply, has_limit=has_limit)
        await memory.begin_reply(cost.prompts, cost.least, cost.expected)
        return cost
