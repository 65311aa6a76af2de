"""Mistral's grid of image tokens, which follows from a picture's size alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image as Picture

from tokenwire_server.images.base import ImageProcessor, Processed


class MistralProcessor:
    def __init__(self, encoder: Any, engines: ImageProcessor | None) -> None:
        """`encoder` is mistral-common's. The engine's processor takes ids that are expanded."""
        self._encoder = encoder
        self._engines = engines
        self.settings: Mapping[str, Any] = {}
        self.max_images = engines.max_images if engines else None

    def process(self, ids: Sequence[int], pictures: Sequence[Picture], **_: Any) -> Processed:
        waiting, placeholder = iter(pictures), self._encoder.special_ids.img
        expanded: list[int] = []
        for token_id in ids:
            expanded += self._grid(next(waiting)) if token_id == placeholder else [token_id]
        return self._engines.process(expanded, pictures) if self._engines else Processed(expanded)

    def _grid(self, picture: Picture) -> list[int]:
        # The library's public call also resizes the pixels, which needs OpenCV.
        columns, rows = self._encoder._image_to_num_tokens(picture)
        special = self._encoder.special_ids
        grid: list[int] = ([special.img] * columns + [special.img_break]) * rows
        return [*grid[:-1], special.img_end]
