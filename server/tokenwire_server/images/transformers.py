"""A Hugging Face checkpoint's own processor, for the torch engine or for none."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image as Picture

from tokenwire_server.images.base import Processed
from tokenwire_server.images.sizes import settings_of
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import decode


class TransformersProcessor:
    max_images: int | None = None

    def __init__(self, folder: Path, tokenizer: Tokenizer, keeps_features: bool) -> None:
        from transformers import AutoProcessor

        self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.settings = settings_of(self._processor)
        self._tokenizer = tokenizer
        self._keeps_features = keeps_features
        self._lock = threading.Lock()  # transformers' tokenizers change state on every call.

    def process(self, ids: Sequence[int], pictures: Sequence[Picture], **options: Any) -> Processed:
        """The features are the model's keyword arguments, for a batch of one."""
        text = decode(self._tokenizer.decoder(skip_special=False), ids)
        with self._lock:
            inputs = self._processor(
                text=[text],
                images=[list(pictures)],
                add_special_tokens=False,
                **options,
                return_tensors="pt" if self._keeps_features else None,
            )
        expanded = list(map(int, inputs["input_ids"][0]))
        if not self._keeps_features:
            return Processed(expanded)
        size = sum(getattr(value, "nbytes", 0) for value in inputs.values())
        return Processed(expanded, dict(inputs), size)
