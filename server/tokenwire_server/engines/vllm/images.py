"""vLLM's own image processor, and the prompts that carry its results to the engine."""

import asyncio
import threading
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from PIL.Image import Image as Picture
from vllm.inputs import mm_input
from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.inputs import PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.utils.torch_utils import set_default_torch_num_threads

from tokenwire_server.chat.job import Job
from tokenwire_server.chat.prompt import ImageSpan
from tokenwire_server.images.base import Processed
from tokenwire_server.images.decoding import decoded
from tokenwire_server.images.sizes import settings_of

_UNSENT_BYTES = 1 << 30


@dataclass(eq=False)
class _Features:
    """An image's tensors are large, so they are not in here. The engine has a cache for them."""

    place: Any
    """Where they go among the processor's ids."""
    given_ids: "array[int]"
    options: dict[str, Any]
    """What the processor was given, should it have to make the tensors again."""

    @property
    def extent(self) -> range:
        return range(self.place.offset, self.place.offset + self.place.length)


class VllmImages:
    def __init__(self, renderer: Any) -> None:
        renderer._join_mm_warmup()  # It uses the processor on a thread of its own.
        self._processor = renderer.get_mm_processor()
        self._thread = ThreadPoolExecutor(1, "image-processor")  # It is not thread-safe.
        # This mirrors the engine's cache, so that tensors which are there are not sent again.
        self._sent = renderer.mm_processor_cache
        self._unsent: LRUCache[_Features, Any] = LRUCache(
            _UNSENT_BYTES, MultiModalCache.get_item_size
        )
        self._unsent_lock = threading.Lock()
        self.max_images: int | None = self._processor.info.allowed_mm_limits["image"]
        self.settings: Mapping[str, Any] = {}
        with suppress(Exception):  # Some models have no processor of transformers'.
            operators = renderer.model_config.multimodal_config.mm_processor_kwargs
            self.settings = settings_of(self._processor.info.get_hf_processor(), operators)

    @classmethod
    def of(cls, renderer: Any) -> "VllmImages | None":
        processor = renderer.mm_processor
        takes_images = processor and processor.info.allowed_mm_limits.get("image")
        return cls(renderer) if takes_images else None

    def process(self, ids: Sequence[int], pictures: Sequence[Picture], **options: Any) -> Processed:
        expanded, item, place = self._thread.submit(self._apply, ids, pictures, options).result()
        features = _Features(place, array("i", ids), options)
        with self._unsent_lock, suppress(ValueError):  # Too large to keep.
            self._unsent[features] = item
        return Processed(expanded, features, 4 * len(ids) + place.length)

    async def prompt_of(self, job: Job) -> Any:
        """Submit it at once: both caches must see the images in the same order."""
        spans, items = job.prompt.spans, dict[str, Any]()
        while lacking := [s for s in spans if s.image.key not in items and not self._was_sent(s)]:
            items[lacking[0].image.key] = await self._item_of(lacking[0])
        keys = [span.image.key for span in spans]
        sent = [items.get(key) for key in keys]
        if self._sent:
            # The known ones come first, so that no new image of the same job pushes one out. An
            # image that repeats is looked up each time, as the shared-memory cache counts its uses.
            for index in sorted(range(len(keys)), key=lambda index: keys[index] in items):
                new: Any = None if sent[index] is None else (sent[index], [])
                self._sent.touch_sender_cache_item(keys[index])
                sent[index] = self._sent.get_and_update_item(new, keys[index])[0]
            with self._unsent_lock:
                for span in filter(self._was_sent, spans):
                    self._unsent.pop(span.features, None)
        return mm_input(
            job.prompt.ids,
            {"image": sent},
            {"image": keys},
            {"image": list(map(_place, spans))},
            cache_salt=job.cache_salt or None,
        )

    def forget(self, job: Job) -> None:
        """The engine may not have this job's images after all, so they will be sent again."""
        for span in job.prompt.spans if self._sent else ():
            self._sent.invalidate(span.image.key)

    def _was_sent(self, span: ImageSpan) -> bool:
        return bool(self._sent and self._sent.is_cached_item(span.image.key))

    async def _item_of(self, span: ImageSpan) -> Any:
        def make_again() -> Any:
            with decoded(span.image) as picture:
                return self._thread.submit(
                    self._apply, span.features.given_ids, [picture], span.features.options
                ).result()[1]

        with self._unsent_lock:
            item = self._unsent.get(span.features)
        return await asyncio.to_thread(make_again) if item is None else item

    def _apply(
        self, ids: Sequence[int], pictures: Sequence[Picture], options: dict[str, Any]
    ) -> tuple[list[int], Any, Any]:
        """Returns the expanded ids, and the first picture's tensors and their place."""
        items = self._processor.info.parse_mm_data({"image": list(pictures)})
        # Given names, vLLM does not hash the pixels. The engine gets our keys instead.
        inputs = ProcessorInputs(list(ids), items, {"image": ["unused"] * len(pictures)}, options)
        with set_default_torch_num_threads():
            result = self._processor.apply(inputs, TimingContext(enabled=False))
        item, place = (result[key]["image"][0] for key in ("mm_kwargs", "mm_placeholders"))
        return list(result["prompt_token_ids"]), item, place


def _place(span: ImageSpan) -> Any:
    """The processor's range in the prompt, without any text around the image's own tokens."""
    place = span.features.place
    offset = span.start - span.lead + place.offset
    start, end = max(offset, span.start), min(offset + place.length, span.end)
    is_embed = None if place.is_embed is None else place.is_embed[start - offset : end - offset]
    return PlaceholderRange(start, end - start, is_embed)
