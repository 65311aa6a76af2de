"""What a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenwire_server.chat.conversation import Image


@dataclass(slots=True)
class ImageSpan:
    """The ids that stand for an image, from its first control token to its last."""

    image: Image
    start: int
    end: int
    features: Any = None
    """What the engine's own processor made of the pixels."""
    lead: int = 0
    """How many ids the processor wrote before the span. Positions in `features` count them."""

    @property
    def replaced(self) -> range:
        """The positions that the engine counts as the image's, if its features have an `extent`."""
        if extent := getattr(self.features, "extent", None):
            return range(
                self.start - self.lead + extent.start, self.start - self.lead + extent.stop
            )
        return range(self.start, self.end)


@dataclass(slots=True)
class Prompt:
    ids: Sequence[int]
    """A list, or an array if the `RenderContext` has `takes_packed_ids`."""
    kept: list[int] = field(default_factory=list)
    """The indexes of the messages whose sampled ids stand in the prompt unchanged."""
    reencoded: list[int] = field(default_factory=list)
    """The indexes of the messages that came with sampled ids which could not be kept."""
    unplaced: Sequence[Image] = ()
    """The images that are still one placeholder each, in the order of those placeholders."""
    spans: Sequence[ImageSpan] = ()
    sampled: Sequence[range] = ()
    """On request, the positions of the ids that the model would have sampled."""
    message_spans: Sequence[range] = ()
    """With those, the positions of each message."""
    is_whole: bool = True
    """False if the start was left out, because what follows it already overflows the context."""

    def last(self, count: int) -> "Prompt":
        """The last `count` ids, or fewer if the cut would fall inside an image."""
        cut = max(len(self.ids) - count, 0)
        cut = next((span.end for span in self.spans if span.start < cut < span.end), cut)
        spans = [
            replace(span, start=span.start - cut, end=span.end - cut)
            for span in self.spans
            if span.start >= cut
        ]
        return replace(self, ids=self.ids[cut:], spans=spans)
