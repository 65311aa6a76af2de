"""A transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Iterable, Iterator

from tokenwire.v1.audio_pb2 import Segment


def cues(segments: Iterable[Segment], format: str) -> Iterator[str]:
    """The parts of a file in the format "srt" or "vtt", each as soon as its segment has come."""
    is_vtt = format == "vtt"
    if is_vtt:
        yield "WEBVTT\n\n"
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(
            _time(at, "." if is_vtt else ",") for at in (segment.start, segment.end)
        )
        text = " ".join(segment.text.split())  # An empty line would end the cue.
        if is_vtt:
            yield f"{times}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"{number}\n{times}\n{text}\n\n"


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
