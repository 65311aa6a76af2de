"""Puts each image's ids in the place of its placeholder.

Each image is processed alone, so the result can be kept for later turns wherever the image stands.
"""

import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from cachetools import LRUCache

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Image
from tokenwire_server.chat.prompt import ImageSpan, Prompt
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.images.shifts import Shifts
from tokenwire_server.images.sizes import options_for
from tokenwire_server.startup import one_line
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import control_ids
from tokenwire_server.work import charge

_ENTRY_OVERHEAD = 1000  # Bytes for a key and the small objects around the ids.


@dataclass(slots=True)
class _Expansion:
    """Some processors write text around an image's tokens, such as Gemma 3's empty lines."""

    before: list[int]
    core: "array[int]"
    after: list[int]
    features: Any
    size: int


class ImagePlacer:
    def __init__(
        self,
        processor: ImageProcessor,
        tokenizer: Tokenizer,
        placeholder: Sequence[int],
        cache_bytes: int,
    ) -> None:
        self.max_images = processor.max_images
        self.hits = self.misses = 0
        self._processor = processor
        self._tokenizer = tokenizer
        self._placeholder = list(placeholder)
        self._controls = control_ids(tokenizer)
        self._cache: LRUCache[str, _Expansion] = LRUCache(cache_bytes, lambda entry: entry.size)
        self._lock = threading.Lock()

    def place(self, prompt: Prompt, context_length: int | None) -> Prompt:
        """Without a context length the prompt is only to be counted, and gets no features.

        With one, the images are taken from the last, until they fill it twice over. So a
        prompt that is a little too long is still counted exactly.
        """
        *gaps, ending = self._split(prompt)
        length = len(ending)
        placed: list[tuple[list[int], Image, _Expansion]] = []
        for gap, image in zip(reversed(gaps), reversed(prompt.unplaced), strict=True):
            if context_length and length > 2 * context_length:
                break
            expansion = self._expansion(image)
            if not context_length:
                expansion = replace(expansion, features=None)
            placed.append((gap, image, expansion))
            length += len(gap) + len(expansion.core)
        ids: list[int] = []
        after: list[int] = []
        spans = []
        shifts = Shifts(len(self._placeholder), self._is_text)
        for gap, image, expansion in reversed(placed):
            reencoded = self._reencoded(ids[-1:], after, gap, expansion.before, [expansion.core[0]])
            shifts.add(gap, reencoded, len(ids), bool(after))
            ids += reencoded
            end = len(ids) + len(expansion.core)
            spans.append(ImageSpan(image, len(ids), end, expansion.features, len(expansion.before)))
            ids += expansion.core
            after = expansion.after
        reencoded = self._reencoded(ids[-1:], after, ending, [], [])
        shifts.add(ending, reencoded, len(ids), bool(after))
        ids += reencoded
        prompt = replace(
            prompt, ids=ids, unplaced=(), spans=spans, is_whole=len(placed) == len(gaps)
        )
        return shifts.apply_to(prompt) if prompt.message_spans else prompt

    def locate(self, ids: Sequence[int], images: Sequence[Image]) -> Prompt:
        """For ids that already have each image as the model's processor writes it."""
        packed, spans, end = array("i", ids).tobytes(), [], 0
        for image in images:
            expansion = self._expansion(image)
            size, core = expansion.core.itemsize, expansion.core.tobytes()
            found = packed.find(core, end * size)
            while found > 0 and found % size:
                found = packed.find(core, found + 1)
            if found < 0:
                count = len(expansion.core)
                problem = f"takes {count} tokens, which the ids do not have in that order"
                raise InvalidRequestError(problem, field=image.field)
            start, end = found // size, (found + len(core)) // size
            spans.append(ImageSpan(image, start, end, expansion.features, len(expansion.before)))
        return Prompt(ids, spans=spans)

    def _split(self, prompt: Prompt) -> list[list[int]]:
        """The ids before, between and after the placeholders."""
        ids, placeholder = list(prompt.ids), self._placeholder
        gaps, start = [], 0
        for position in [n for n, token_id in enumerate(ids) if token_id == placeholder[0]]:
            if position >= start and ids[position : position + len(placeholder)] == placeholder:
                gaps.append(ids[start:position])
                start = position + len(placeholder)
        if len(gaps) != len(prompt.unplaced):
            raise InvalidRequestError(
                f"has {len(prompt.unplaced)} images, but the model's chat template makes places "
                f"for {len(gaps)} in this conversation",
                field="messages",
            )
        return [*gaps, ids[start:]]

    def _expansion(self, image: Image) -> _Expansion:
        with self._lock:
            if known := self._cache.get(image.key):
                self.hits += 1
                return known
            self.misses += 1
        expansion = self._process(image)
        with self._lock:
            if expansion.size <= self._cache.maxsize:
                self._cache[image.key] = expansion
        return expansion

    def _process(self, image: Image) -> _Expansion:
        from tokenwire_server.images.decoding import decoded

        options = options_for(image, self._processor.settings)
        with decoded(image) as picture:
            try:
                processed = self._processor.process(self._placeholder, [picture], **options)
            except Exception as error:  # Such as a picture that is too narrow for the model.
                problem = f"the model's image processor refuses it: {one_line(error)}"
                raise InvalidRequestError(problem, field=image.field) from None
        charge(processed.size)
        ids = processed.ids
        marks = [position for position, token_id in enumerate(ids) if not self._is_text(token_id)]
        core = array("i", ids[marks[0] : marks[-1] + 1])
        size = _ENTRY_OVERHEAD + len(core) * core.itemsize + processed.size
        return _Expansion(ids[: marks[0]], core, ids[marks[-1] + 1 :], processed.features, size)

    def _reencoded(
        self, left: list[int], after: list[int], gap: list[int], before: list[int], right: list[int]
    ) -> list[int]:
        """`after + gap + before`, encoded as one text where a processor's text meets the gap's.

        `left` and `right` are the control tokens on each side, which can alter a text's spaces.
        """
        if not after and not before:
            return gap
        runs = [
            list(run) for _, run in groupby([*left, *after, *gap, *before, *right], self._is_text)
        ]
        for index in {*([1] if after else []), *([len(runs) - 2] if before else [])}:
            opener = runs[index - 1][-1:] if index else []
            closer = runs[index + 1][:1] if index + 1 < len(runs) else []
            pieces = b"".join(self._tokenizer.pieces[token_id] for token_id in runs[index])
            segments: list[str | int] = [*opener, pieces.decode(errors="replace"), *closer]
            encoded = self._tokenizer.encode_segments(segments, self._controls)
            runs[index] = encoded[len(opener) : len(encoded) - len(closer)]
        ids = [token_id for run in runs for token_id in run]
        return ids[len(left) : len(ids) - len(right)]

    def _is_text(self, token_id: int) -> bool:
        return token_id not in self._controls and token_id < self._tokenizer.vocab_size
