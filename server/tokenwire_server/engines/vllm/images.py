"""vLLM's own image processor, and the prompts that carry its results to the engine."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL.Image import Image as Picture
from vllm.inputs import mm_input
from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.inputs import PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.utils.torch_utils import set_default_torch_num_threads

from tokenwire_server.chat.job import Job
from tokenwire_server.chat.prompt import ImageSpan
from tokenwire_server.images.base import Processed


class _Features(NamedTuple):
    item: Any
    """The tensors."""
    place: Any
    """Where they go among the processor's ids."""


class VllmImages:
    def __init__(self, renderer: Any) -> None:
        renderer._join_mm_warmup()  # It uses the processor on a thread of its own.
        self._processor = renderer.get_mm_processor()
        # This mirrors the engine's cache, so that tensors which are there are not sent again.
        self._sent = renderer.mm_processor_cache
        self._lock = threading.Lock()  # vLLM too calls its processor from one thread at a time.
        self.max_images: int | None = self._processor.info.allowed_mm_limits["image"]

    @classmethod
    def of(cls, renderer: Any) -> "VllmImages | None":
        processor = renderer.mm_processor
        takes_images = processor and processor.info.allowed_mm_limits.get("image")
        return cls(renderer) if takes_images else None

    def process(self, ids: Sequence[int], pictures: Sequence[Picture]) -> Processed:
        with self._lock, set_default_torch_num_threads():
            items = self._processor.info.parse_mm_data({"image": list(pictures)})
            # Given names, vLLM does not hash the pixels. The engine gets our keys instead.
            inputs = ProcessorInputs(list(ids), items, {"image": ["unused"] * len(pictures)})
            result = self._processor.apply(inputs, TimingContext(enabled=False))
        item, place = (result[key]["image"][0] for key in ("mm_kwargs", "mm_placeholders"))
        size = MultiModalCache.get_item_size(item)
        return Processed(list(result["prompt_token_ids"]), _Features(item, place), size)

    def prompt_of(self, job: Job) -> Any:
        """Submit it at once: both caches must see the images in the same order."""
        spans = job.prompt.spans
        keys, items = [own.image.key for own in spans], [own.features.item for own in spans]
        if self._sent:
            for key in keys:  # As in the engine, so that no image pushes out one of the same job.
                self._sent.touch_sender_cache_item(key)
            pairs = zip(items, keys, strict=True)
            items = [self._sent.get_and_update_item((item, []), key)[0] for item, key in pairs]
        return mm_input(
            job.prompt.ids,
            {"image": items},
            {"image": keys},
            {"image": list(map(_place, spans))},
            cache_salt=job.cache_salt or None,
        )

    def forget(self, job: Job) -> None:
        """The engine may not have this job's images after all, so they will be sent again."""
        for span in job.prompt.spans if self._sent else ():
            self._sent.invalidate(span.image.key)


def _place(span: ImageSpan) -> Any:
    """The processor's range in the prompt, without any text around the image's own tokens."""
    own = span.features.place
    offset = span.start - span.lead + own.offset
    start, end = max(offset, span.start), min(offset + own.length, span.end)
    is_embed = None if own.is_embed is None else own.is_embed[start - offset : end - offset]
    return PlaceholderRange(start, end - start, is_embed)
