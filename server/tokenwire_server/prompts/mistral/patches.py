"""The one place that changes objects of mistral-common's.

The library encodes every message of a chat anew, and then decodes the whole result. A copy of its
encoder is made to remember texts and to skip the decoding. docs/performance.md has what that saves.
The copy also writes each image as one [IMG], which is expanded later from a cache of its own.
"""

import copy
import logging
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from mistral_common.protocol.instruct.chunk import ImageURLChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.image import ImageEncoding

from tokenwire_server.prompts.id_cache import IdCache
from tokenwire_server.prompts.overflow import check_count, check_fits
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.backends.mistral import MistralTokenizer
from tokenwire_server.work import charge

log = logging.getLogger(__name__)

DEFERRED_IMAGE = ImageURLChunk(image_url="")
_PROBE: Any = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Café [INST] 12\n"},
    {"role": "assistant", "content": "Be brief."},
    {"role": "user", "content": "Why?"},
]


@dataclass
class _Request:
    """What the patch knows of the chat that the library is encoding."""

    salt: str = ""
    context_length: int | None = None
    tokens: int = 0


_request: ContextVar[_Request | None] = ContextVar("request", default=None)


class CachingEncoder:
    """Gives the library's own ids. If the patched copy does not at start-up, it is not used."""

    def __init__(self, tokenizer: MistralTokenizer, cache_bytes: int) -> None:
        self.cache: IdCache | None = None
        self._encoder = tokenizer.reference
        self.defers_images = False
        if _patch_is_exact(tokenizer):
            self.defers_images = tokenizer.image_encoder is not None
            cache = IdCache(cache_bytes)
            self._encoder = _patched(tokenizer, cache)
            self.cache = cache if cache_bytes else None
        else:
            log.warning("The prompt cache is off: this mistral-common encodes in a new way")

    def encode(self, request: Any, salt: str, context_length: int | None) -> list[int]:
        _request.set(_Request(salt, context_length))
        return self._encoder.encode_chat_completion(request).tokens  # type: ignore[no-any-return]


def _patch_is_exact(tokenizer: MistralTokenizer) -> bool:
    def ids(encoder: Any) -> Any:
        return encoder.encode_chat_completion(ChatCompletionRequest.from_openai(_PROBE)).tokens

    try:
        return bool(ids(_patched(tokenizer, IdCache(1 << 20))) == ids(tokenizer.reference))
    except Exception:  # A release may have moved or changed anything that the patch touches.
        return False


def _patched(tokenizer: MistralTokenizer, cache: IdCache) -> Any:
    def encode(text: str, bos: bool, eos: bool) -> list[int]:
        request = _request.get() or _Request()
        if (known := cache.get(key := (request.salt, text))) is None:
            check_fits(tokenizer, text, request.context_length)
            parts = slicing.encode(tokenizer, text, add_special=False, parse_special=False)
            known = cache.put(key, slicing.joined(ids for ids, _ in parts))
        request.tokens += len(known)
        check_count(request.tokens, request.context_length)
        charge(len(known) * 48)
        ids = slicing.as_list(known)
        return [plain.bos_id] * bos + ids + [plain.eos_id] * eos if bos or eos else ids

    encoder = copy.copy(tokenizer.reference)
    instruct = encoder.instruct_tokenizer = copy.copy(encoder.instruct_tokenizer)
    plain = instruct.tokenizer = copy.copy(instruct.tokenizer)
    plain.encode = encode
    instruct.decode = lambda *_, **__: ""
    if images := tokenizer.image_encoder:
        instruct.image_encoder = lambda _: ImageEncoding([images.special_ids.img], np.empty(0))
    return encoder
