"""The work of TokenizerService. Everything here may run in a thread."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire_server.chat.capability import Capability
from tokenwire_server.intake.limits import LIMITS, check_count, check_range, unknown_id
from tokenwire_server.intake.memory import costs
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.conversation import ignored_hints, read_conversation, render
from tokenwire_server.service.requests.texts import EncodeOptions, blamed_on
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import Decoder, decode
from tokenwire_server.tokenizers.truncation import truncate
from tokenwire_server.work import charge, stop_if_abandoned

_STEP = 1 << 14
_Item = TypeVar("_Item")


def tokenize(model: ServedModel, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    check_count(request.texts, "texts", LIMITS.max_batch_size, required=True)
    _check_count_only(request, "return_offsets")
    check_range(request.max_tokens, "max_tokens", 0, (1 << 31) - 1)
    if request.return_offsets or request.HasField("max_tokens"):
        model.require(
            Capability.OFFSETS, "return_offsets" if request.return_offsets else "max_tokens"
        )
    tokenizer, response = model.tokenizer, pb.TokenizeResponse(context_length=model.context_length)
    options = EncodeOptions.of(request, tokenizer)._asdict()
    for index, text in enumerate(request.texts):
        result = response.results.add()
        with blamed_on(f"texts[{index}]"):
            if request.HasField("max_tokens"):
                parts = slicing.encode(tokenizer, text, **options)
                limit = request.max_tokens
                if any(count > limit for count in accumulate(len(ids) for ids, _ in parts)):
                    text = result.truncated_text = truncate(tokenizer, text, limit, **options)
            offsets = request.return_offsets
            for ids, spans in slicing.encode(tokenizer, text, **options, with_spans=offsets):
                _describe(result, ids, request, tokenizer)
                if spans:
                    result.start_offsets.extend(start for start, _ in spans)
                    result.end_offsets.extend(end for _, end in spans)
    return response


def tokenize_chat(model: ServedModel, request: pb.TokenizeChatRequest) -> pb.TokenizeChatResponse:
    model.require(Capability.TOKENIZE_CHAT)
    _check_count_only(request, "return_assistant_mask")
    conversation = read_conversation(model, request)
    context = RenderContext(request.cache_salt)
    prompt, reuse = render(model, conversation, context, with_spans=request.return_assistant_mask)
    response = pb.TokenizeChatResponse(token_reuse=reuse, context_length=model.context_length)
    response.ignored.extend(ignored_hints(model, request.template_options))
    response.result.SetInParent()
    for ids in _in_steps(prompt.ids):
        _describe(response.result, ids, request, model.tokenizer)
    for placed in prompt.spans:
        response.result.image_spans.add(
            message_index=placed.image.message_index,
            part_index=placed.image.part_index,
            start=placed.start,
            end=placed.end,
        )
    if request.return_assistant_mask:
        mask = [False] * len(prompt.ids)
        for span in prompt.sampled:
            mask[span.start : span.stop] = [True] * len(span)
        for part in _in_steps(mask):
            response.result.assistant_mask.extend(part)
        for span in prompt.message_spans:
            response.result.message_spans.add(start=span.start, end=span.stop)
    return response


def detokenize(model: ServedModel, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
    check_count(request.sequences, "sequences", LIMITS.max_batch_size, required=True)
    response = pb.DetokenizeResponse()
    for index, sequence in enumerate(request.sequences):
        stream = TextStream(model.tokenizer, f"sequences[{index}].")
        response.texts.append(stream.feed(sequence, request.skip_special_tokens, is_last=True))
    return response


class TextStream:
    """One sequence's decoding. Detokenize is a stream with a single message."""

    def __init__(self, tokenizer: Tokenizer, path: str = "") -> None:
        self._tokenizer = tokenizer
        self._path = path
        self._decoder: Decoder | None = None
        self._skip_special = False

    def feed(
        self,
        message: pb.TokenSequence | pb.DetokenizeStreamRequest,
        skip_special: bool | None,
        is_last: bool = False,
    ) -> Any:
        """Returns UTF-8, which a proto's string takes too: a `str` may be four times as big."""
        context: list[int] = []
        for ids in self._known(message.context_token_ids, "context_token_ids"):
            context = context[-_STEP:] + ids
        if self._decoder is None:
            self._skip_special = bool(skip_special)
            self._decoder = self._tokenizer.decoder(
                skip_special=self._skip_special, context=context
            )
        elif context or skip_special not in (None, self._skip_special):
            field = "context_token_ids" if context else "skip_special_tokens"
            raise InvalidRequestError("can be set only in the stream's first request", field=field)
        parts = []
        for ids in self._known(message.token_ids, "token_ids"):
            parts.append(decode(self._decoder, ids).encode())
            charge(len(parts[-1]) * costs.DECODED_BYTE)
        return b"".join([*parts, self.flush().encode() if is_last else b""])

    def flush(self) -> str:
        return self._decoder.flush() if self._decoder else ""

    def _known(self, given: Sequence[int], field: str) -> Iterator[list[int]]:
        for step, ids in enumerate(_in_steps(given)):
            stop_if_abandoned()
            if unknown := {token_id for token_id in set(ids) if not self._tokenizer.has(token_id)}:
                index = next(index for index, token_id in enumerate(ids) if token_id in unknown)
                path = f"{self._path}{field}[{step * _STEP + index}]"
                raise unknown_id(ids[index], path, self._tokenizer.vocab_size)
            yield ids


def _in_steps(items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """One call into a library holds Python's lock throughout, so none may get a long list."""
    return (list(items[start : start + _STEP]) for start in range(0, len(items), _STEP))


def _check_count_only(request: pb.TokenizeRequest | pb.TokenizeChatRequest, *more: str) -> None:
    for name in ("return_pieces", "return_spellings", *more):
        if request.count_only and getattr(request, name):
            raise InvalidRequestError("cannot be set together with count_only", field=name)


def _describe(
    result: pb.Tokenization,
    ids: list[int],
    request: pb.TokenizeRequest | pb.TokenizeChatRequest,
    tokenizer: Tokenizer,
) -> None:
    charge(len(ids) * costs.token_in_reply(request))
    result.count += len(ids)
    if not request.count_only:
        result.token_ids.extend(ids)
    if request.return_pieces:
        result.pieces.extend(tokenizer.pieces[token_id] for token_id in ids)
    if request.return_spellings:
        result.spellings.extend(tokenizer.spelling(token_id) for token_id in ids)
