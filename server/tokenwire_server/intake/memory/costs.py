"""How many bytes of memory a call is expected to take.

The factors are measured by benchmarks/memory.py. Where the true cost shows only during the work,
as with a text that has a token for every byte, the work reserves the rest as it goes.
"""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.chat.events import Event, Piece
from tokenwire_server.chat.job import Job
from tokenwire_server.engines.base import MAX_MERGED_SCORES

CALL = 32 << 10
"""Any open call: its tasks, its buffers and its record."""
HELD_CALL = 512
"""A call that waits on its stream, beside the bytes of its request."""
ID_IN_A_REPLY = 28  # Protobuf's arrays keep their smaller selves as they grow.
DECODED_BYTE = 6
JSON_REPLY_BYTE = 12
"""For each byte of a proto response: the response and its JSON together."""
GRPC_REPLY_BYTE = 2
"""gRPC holds a message, and a copy of it, until the caller has read it."""
STORED_BYTE = 10
"""A stored response is read, decoded, made into a proto request, and stored again."""
FETCHED_BYTE = 2
CLIP = 4 << 20
"""A clip that the engine has: its samples as floats, and their spectrogram."""
STREAM_LEEWAY = 1 << 20
"""A full budget does not end a stream over the few parts that are on their way."""
_PARSING_BYTE, _PARSED_BYTE = 5, 3
_VECTOR_VALUE = 48
_BYTES_PER_TOKEN = 3
_CHAT_BYTE = 28  # Rendering and marker protection make several copies, at 4 bytes a character.
_OVERLONG_CHAT_BYTE = 12
_FILE_BYTE = 4
_ID_IN_A_PROMPT = 48
_TOKEN, _SCORE, _SCORE_SENT, _PROMPT_SCORE = 100, 130, 180, 600
_MASKED_IDS_IN_A_SCORE = 8
_CHOICE = 4 << 10
_REPORT = 4 << 10
_PART, _PART_BYTE = 1024, 6
# Tokens. With no limit from the caller, all the rest of a long context is too much to reserve.
_LONG_REPLY = 16_384


def body(size: int) -> int:
    """A call whose request has arrived this far, as bytes."""
    return CALL + size


def body_being_parsed(size: int, values: int, width: int) -> int:
    """`values` is from `scanning`. `width` is the bytes for each character of a Python string."""
    return body(size) + values + size * _PARSING_BYTE * width // 2


def parsed_request(size: int, values: int = 0, width: int = 1) -> int:
    """A call with its request's values, and the proto message that is made of them."""
    return CALL + values + size * (_PARSED_BYTE + width - 1)


def token_in_reply(request: pb.TokenizeRequest | pb.TokenizeChatRequest) -> int:
    if request.count_only:
        return 0
    offsets = isinstance(request, pb.TokenizeRequest) and request.return_offsets
    mask = isinstance(request, pb.TokenizeChatRequest) and request.return_assistant_mask
    texts = request.return_pieces + request.return_spellings
    return ID_IN_A_REPLY * (1 + 2 * offsets + mask) + 96 * texts


def tokenizing(request: Any, size: int, image_size: int) -> tuple[int, int]:
    """What the work takes in any case, and what it is expected to charge for its tokens."""
    text = size - image_size
    tokens = text // _BYTES_PER_TOKEN
    match request:
        case pb.TokenizeRequest():
            return 5 * size, tokens * token_in_reply(request)
        case pb.DetokenizeRequest() | pb.DetokenizeStreamRequest():
            return 0, size * DECODED_BYTE
        case pb.TokenizeChatRequest():
            return prompting(size, image_size), tokens * token_in_reply(request)
        case ChatRequest() | CompletionRequest():
            return prompting(size, image_size), tokens * ID_IN_A_REPLY
        case pb.DetokenizeChatRequest():
            return prompting(size, image_size) + len(request.token_ids) * _TOKEN, 0
    return 0, 0


def prompting(size: int, image_size: int = 0, probably_exceeds_context: bool = False) -> int:
    """A prompt that is probably too long is rendered only once, to find out."""
    per_byte = _OVERLONG_CHAT_BYTE if probably_exceeds_context else _CHAT_BYTE
    return (size - image_size) * per_byte + image_size * _FILE_BYTE


def choices(count: int) -> int:
    """The job and the reader of each choice but the first, which `CALL` covers."""
    return (count - 1) * _CHOICE


def pooling(size: int, values: int) -> int:
    return 6 * size + values * _VECTOR_VALUE


def decoding_audio(size: int) -> tuple[int, int]:
    """What the work takes in any case, and what it charges for a typical file of speech."""
    return 2 * size, 4 * size + CLIP


def unsent_part(events: Sequence[Event], details: Message | None) -> int:
    text = sum(len(event.text) for event in events if isinstance(event, Piece))
    return _PART + _PART_BYTE * (text + (0 if details is None else details.ByteSize()))


class ReplyCost:
    """A generation's memory once its prompts are made."""

    def __init__(
        self, jobs: Sequence[Job], n: int, image_size: int, *, is_kept: bool, has_limit: bool
    ) -> None:
        """`is_kept`: the reply is not streamed. `has_limit`: the caller has set `max_tokens`."""
        sampling = jobs[0].sampling
        scores = 0 if sampling.logprobs is None else 1 + sampling.logprobs
        scores += sampling.top_k // _MASKED_IDS_IN_A_SCORE * sampling.returns_mask
        prompt_scores = 0 if sampling.prompt_logprobs is None else 1 + sampling.prompt_logprobs
        prompt_token = _ID_IN_A_PROMPT + n * (8 + prompt_scores * _PROMPT_SCORE)
        self.prompts = image_size + prompt_token * sum(len(job.prompt.ids) for job in jobs[::n])
        self.prompts += choices(len(jobs))
        self._kept_token = (_TOKEN + scores * _SCORE) * is_kept
        self._sent_token = self._kept_token + scores * _SCORE_SENT * is_kept
        self.unread_report = _REPORT + scores * _SCORE * MAX_MERGED_SCORES
        self.least = self.when_sent(sum(map(_fewest_tokens, jobs)))
        limits = [job.sampling.max_tokens for job in jobs]
        most = sum(limits) if has_limit else sum(min(limit, _LONG_REPLY) for limit in limits)
        self.expected = max(self.least, self.when_sent(most))

    def while_generating(self, tokens: int, backlog: int) -> int:
        """`backlog` is the memory of the output that the reader has not taken."""
        return self.prompts + tokens * self._kept_token + backlog

    def when_sent(self, tokens: int) -> int:
        return self.prompts + tokens * self._sent_token


def _fewest_tokens(job: Job) -> int:
    return job.sampling.min_tokens if job.sampling.stop_ids else job.sampling.max_tokens
