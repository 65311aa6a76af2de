"""Runs the work on a request where its size says, once its images and its memory are there."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.tokenizer_pb2 import DetokenizeStreamRequest
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.intake.threads import Pool, Threads, pool_for
from tokenwire_server.prompts.overflow import probably_exceeds_context
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.fetching import Fetcher
from tokenwire_server.service.requests.images import ConversationRequest, has_few_parts, image_parts

_Result = TypeVar("_Result")
_MANY_MESSAGES, _MANY_CHOICES = 1000, 128


class Preparer:
    def __init__(self, media_domains: Collection[str]) -> None:
        self.threads = Threads()
        self._fetcher = Fetcher(media_domains)

    async def tokenize(
        self, model: ServedModel, request: Any, memory: CallMemory, task: Callable[[], _Result]
    ) -> _Result:
        """Runs the task of a call to TokenizerService."""
        size, images = await self._fetch_and_measure(model, request, memory)
        pool, (cost, credit) = _pool(request, size, images), costs.tokenizing(request, size, images)
        is_repeatable = not isinstance(request, DetokenizeStreamRequest)  # Its decoder has state.
        return await self.threads.run(
            pool, task, memory.preparation, cost, credit, is_repeatable=is_repeatable
        )

    async def make_prompts(
        self,
        model: ServedModel,
        request: Any,
        memory: CallMemory,
        task: Callable[[], None],
        *,
        context_length: int | None,
        needs_grammar: bool,
        choice_count: int,
    ) -> int:
        """Runs the task that prepares a generation. Returns the bytes of the request's images."""
        memory.begin_prompts()
        size, images = await self._fetch_and_measure(model, request, memory)
        cost = costs.prompting(size, images, probably_exceeds_context(size, context_length))
        cost += costs.choices(choice_count)
        is_slow = needs_grammar or choice_count > _MANY_CHOICES
        pool = Pool.SLOW_PER_BYTE if is_slow else _pool(request, size, images)
        await self.threads.run(pool, task, memory.preparation, cost)
        return images

    async def _fetch_and_measure(
        self, model: ServedModel, request: Any, memory: CallMemory
    ) -> tuple[int, int]:
        """Fetches the request's images into it. Returns its bytes then, and those of the images."""
        if model.images and isinstance(request, ConversationRequest):
            pool = None if has_few_parts(request) else Pool.SLOW_PER_BYTE
            find = partial(image_parts, model, request)
            if parts := await self.threads.run(pool, find, memory.preparation):
                await self._fetcher.fetch_into(parts, memory.request)
                return request.ByteSize(), sum(part.content.ByteSize() for part in parts)
        elif model.images and isinstance(request, CompletionRequest):
            images = (image for prompt in request.prompts for image in prompt.images)
            return memory.size_of(request), sum(image.ByteSize() for image in images)
        return memory.size_of(request), 0


def _pool(request: Any, size: int, images: int) -> Pool | None:
    """A small file can take long to decode, so any image takes the work off the event loop."""
    if len(getattr(request, "messages", ())) > _MANY_MESSAGES:
        return Pool.SLOW_PER_BYTE
    pool = pool_for(size - images)
    return Pool.IMAGES if images and pool is not Pool.HUGE else pool
