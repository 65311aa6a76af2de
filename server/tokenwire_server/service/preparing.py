"""Runs a request's tokenizer work in the right place, once its images and its memory are there."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.intake import costs
from tokenwire_server.intake.budget import Reservation
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.threads import Pool, Threads, pool_for
from tokenwire_server.prompts.overflow import probably_exceeds_context
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.fetching import Fetcher
from tokenwire_server.service.requests.images import ConversationRequest, has_few_parts, image_parts

_Result = TypeVar("_Result")
_MANY_MESSAGES = 1000


class Preparer:
    def __init__(self, media_domains: Collection[str]) -> None:
        self.threads = Threads()
        self._fetcher = Fetcher(media_domains)

    async def tokenize(
        self, model: ServedModel, request: Any, caller: Caller, task: Callable[[], _Result]
    ) -> _Result:
        """For a call of TokenizerService."""
        memory = caller.memory
        size, images = await self._fetch_and_measure(model, request, caller)
        fixed, credit = costs.tokenizing(request, size, images)
        return await self.threads.run(_lane(request, size, images), task, memory, fixed, credit)

    async def prepare(
        self, plan: Plan[Any], request: ChatRequest | CompletionRequest, caller: Caller
    ) -> int:
        """Returns the memory that the request goes on taking afterwards."""
        model, memory = plan.model, caller.memory
        size, images = await self._fetch_and_measure(model, request, caller)
        held = memory.size
        cost = costs.prompting(size, images, probably_exceeds_context(size, plan.context_length))
        lane = Pool.SLOW_PER_BYTE if plan.needs_grammar else _lane(request, size, images)
        await self.threads.run(lane, plan.prepare, memory, cost)
        return held + images

    async def _fetch_and_measure(
        self, model: ServedModel, request: Any, caller: Caller
    ) -> tuple[int, int]:
        """Fetches the request's images into it. Returns its bytes then, and those of the images."""
        images = await self._fetch_images(model, request, caller.memory)
        return request.ByteSize() if images else caller.size_of(request), images

    async def _fetch_images(self, model: ServedModel, request: Any, memory: Reservation) -> int:
        """Returns the bytes of the request's image parts, which is 0 only if it has none."""
        if not model.images or not isinstance(request, ConversationRequest):
            return 0
        lane = None if has_few_parts(request) else Pool.SLOW_PER_BYTE
        parts = await self.threads.run(lane, partial(image_parts, model, request), memory)
        if parts:
            await self._fetcher.fetch_into(parts, memory)
        return sum(part.content.ByteSize() for part in parts)


def _lane(request: Any, size: int, images: int) -> Pool | None:
    """A small file can take long to decode, so any image takes the work off the event loop."""
    if len(getattr(request, "messages", ())) > _MANY_MESSAGES:
        return Pool.SLOW_PER_BYTE
    lane = pool_for(size - images)
    return Pool.IMAGES if images and lane is not Pool.HUGE else lane
