"""The steps of one Chat or Complete call, from its checked request to its last part."""

from functools import partial

from tokenwire_server.intake.memory.costs import ReplyCost
from tokenwire_server.intake.threads import Pool
from tokenwire_server.service.generation.delivery import Delivery
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.generation.run import EngineRun
from tokenwire_server.service.generation.scheduler import ChunkScheduler
from tokenwire_server.service.generation.slow_readers import SlowReaderMonitor
from tokenwire_server.service.preparing import Preparer
from tokenwire_server.service.reply_parts import Chunk, Sink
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
        with self._shared.admission.admit(plan.choice_count) as places:
            image_size = await self._preparer.make_prompts(
                plan.model,
                plan.request,
                memory,
                plan.prepare,
                context_length=plan.sampling.context_length,
                needs_grammar=plan.needs_grammar,
            )
            jobs = [choice.job for choice in plan.choices]
            cost = ReplyCost(jobs, plan.n, image_size, sink.keeps_reply)
            await memory.begin_reply(cost.least, cost.expected)
            with EngineRun(plan, call, places, self._shared) as run:
                delivery = Delivery(run, encoder, sink, call, self._scheduler, self._client_timeout)
                await run.start(delivery.schedule)
                with self._monitor.running(
                    lambda now: delivery.check_reader_and_memory(cost, plan.generated, now)
                ):
                    await delivery.send_all(
                        partial(threads.run, Pool.SLOW_PER_BYTE, lease=memory.reply)
                    )
        if sink.keeps_reply:
            await memory.reply.raise_to(cost.when_sent(plan.generated))
