"""Tells tags and holes from sound in MP3 and AAC files, which are frames with no container.

They have no times and no index, so FFmpeg looks for the next thing like a frame. In an AAC file
it drops the bytes that it has passed. In an MP3 it puts them at the front of the next packet.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenwire_server.work import stop_if_abandoned

# The headers of ID3v2 and of APEv2. Each gives the size of the rest of its tag.
_TAG = re.compile(
    rb"ID3[\x02-\x04]\0.(?P<id3>[\0-\x7f]{4})|APETAGEX.{4}(?P<ape>.{4}).{7}[\xa0\xe0]\0{8}", re.S
)
_LARGEST_MP3_FRAME = 1729  # Bytes: layer II, at 384 kbit/s and 32 kHz.
_LARGEST_AAC_CHANNEL = 1536  # Bytes: twice the standard's limit, which encoders overshoot.
_USUAL_BIT_RATE = 128_000


def timed_sound(file: Any, data: bytes) -> Iterator[Any]:
    """The packets outside the tags, timed so that a hole in the file is a gap in their times.

    Files that were joined have tags in the middle, and parts of a cover picture look like frames.
    Bytes that are passed beside a tag or at an end of the file are padding, and leave no gap.
    """
    track, is_mp3 = file.streams.audio[0], file.format.name == "mp3"
    largest_frame = _LARGEST_MP3_FRAME if is_mp3 else _LARGEST_AAC_CHANNEL * (track.channels or 8)
    time, end, tag_end, is_after_sound = 0, 0, 0, False
    for packet in file.demux(track):
        stop_if_abandoned()
        if not packet.size:  # The last packet only flushes the decoder.
            yield packet
            continue
        # The position that FFmpeg gives an AAC packet leaves out the bytes that were dropped.
        place = packet.pos if is_mp3 else data.find(bytes(packet), end)
        if place < 0:  # FFmpeg has made this packet from pieces of junk.
            place = len(data)
        start, end = end, place + packet.size
        for tag in _TAG.finditer(data, max(start, tag_end), end):
            tag_end = max(tag_end, tag.end() + _stated_size(tag))
        if start < tag_end:
            is_after_sound = False
        if place < tag_end:
            continue
        packet.pts = packet.dts = time
        time += packet.duration or 0
        if is_after_sound:
            passed = place - start + (packet.size if packet.size > largest_frame else 0)
            time += int(passed * 8 / (track.bit_rate or _USUAL_BIT_RATE) / packet.time_base)
        is_after_sound = True
        yield packet


def _stated_size(tag: re.Match[bytes]) -> int:
    if tag["ape"]:
        return int.from_bytes(tag["ape"], "little")
    return sum(byte << shift for byte, shift in zip(tag["id3"], (21, 14, 7, 0), strict=True))
