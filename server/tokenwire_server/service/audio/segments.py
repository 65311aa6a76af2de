"""Reads what Whisper wrote for a clip: texts, with timestamps around them."""

from itertools import groupby
from statistics import fmean

from tokenwire.v1.audio_pb2 import Segment
from tokenwire_server.audio.clips import Clip
from tokenwire_server.chat.job import Step
from tokenwire_server.checkpoint.speech import Speech
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import decode

_SHORTEST_REST = 0.5  # Seconds.


def read_segments(
    step: Step, clip: Clip, speech: Speech, tokenizer: Tokenizer, is_timed: bool
) -> tuple[list[Segment], Clip | None]:
    """Also returns the rest of the clip, if the model stopped short of its end.

    Nothing holds the model to the order of its timestamps, so they are put in order here.
    """
    ids, first_time = step.token_ids, speech.untimed_id + 1
    kept = [n for n, i in enumerate(ids) if i < speech.end_id or (is_timed and i >= first_time)]
    runs = [list(run) for _, run in groupby(kept, lambda n: ids[n] < speech.end_id)]
    offset, now, segments = clip.offset / clip.rate, 0.0, []

    def time_at(position: int) -> float:
        return min(max((ids[position] - first_time) * speech.tick, now), clip.seconds)

    for run, following in zip(runs, [*runs[1:], []], strict=False):
        if ids[run[0]] >= first_time:
            now = time_at(run[-1])
            continue
        start, now = now, time_at(following[0]) if following else clip.seconds
        own = [ids[n] for n in run]
        if (text := decode(tokenizer.decoder(skip_special=True), own)).strip():
            times = {"start": round(offset + start, 3), "end": round(offset + now, 3)}
            mean = fmean(step.scores[n].logprob for n in run) if step.scores else None
            segments.append(Segment(**times, text=text, token_ids=own, mean_logprob=mean))
    # A last timestamp that opens a phrase says that more is spoken, which the model left for later.
    is_unfinished = len(runs) > 1 and len(runs[-1]) > 1 and ids[runs[-1][0]] >= first_time
    if is_unfinished and _SHORTEST_REST < now < clip.seconds - _SHORTEST_REST:
        return segments, clip.cut_at(now)[1]
    return segments, None
