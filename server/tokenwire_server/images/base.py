"""The contract of an image processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 1 << 27  # A phone's 108-megapixel photo fits.


@dataclass(slots=True)
class Processed:
    ids: list[int]
    features: Any = None
    """Whatever the engine needs beside the ids. Nothing else looks inside."""
    size: int = 0
    """The bytes that `features` take."""


class ImageProcessor(Protocol):
    max_images: int | None
    """The most images that one prompt may have, if the model or the engine sets a limit."""

    settings: Mapping[str, Any]
    """Those of the transformers image processor behind it, if there is one."""

    def process(
        self, ids: Sequence[int], pictures: Sequence["Picture"], **options: Any
    ) -> Processed:
        """Expands the placeholders in `ids`, one for each picture. Called from several threads.

        Features are needed only where there is a single picture. `options` replace `settings`.
        """
