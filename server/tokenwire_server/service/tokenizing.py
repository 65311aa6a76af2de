"""The work of TokenizerService. Everything here may run in a thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.service.conversation import ignored_hints, read_conversation, render
from tokenwire_server.service.limits import LIMITS, check_count, check_range, unknown_id
from tokenwire_server.service.model import ServedModel
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.decoding import Decoder, decode
from tokenwire_server.tokenizers.truncation import truncate


class EncodeOptions(NamedTuple):
    add_special: bool
    parse_special: bool

    @classmethod
    def of(
        cls, request: pb.TokenizeRequest | CompletionRequest, tokenizer: Tokenizer
    ) -> "EncodeOptions":
        parse_is_set = request.HasField("parse_special_tokens")
        return cls(
            request.add_special_tokens or not request.HasField("add_special_tokens"),
            request.parse_special_tokens if parse_is_set else tokenizer.parses_special_tokens,
        )


@contextmanager
def blamed_on(field: str) -> Iterator[None]:
    """Names the request's field in a tokenizer's error, which the tokenizer cannot know."""
    try:
        yield
    except InvalidRequestError as error:
        error.field = error.field or field
        raise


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
            ids = tokenizer.encode(text, **options)
            if request.HasField("max_tokens") and len(ids) > request.max_tokens:
                text = truncate(tokenizer, text, request.max_tokens, **options)
                result.truncated_text, ids = text, tokenizer.encode(text, **options)
            if request.return_offsets:
                spans = tokenizer.spans(text, **options)
                result.start_offsets.extend(start for start, _ in spans)
                result.end_offsets.extend(end for _, end in spans)
        _describe(result, ids, request, tokenizer)
    return response


def tokenize_chat(model: ServedModel, request: pb.TokenizeChatRequest) -> pb.TokenizeChatResponse:
    model.require(Capability.TOKENIZE_CHAT)
    _check_count_only(request, "return_assistant_mask")
    conversation = read_conversation(model, request)
    prompt, reuse = render(model, conversation, with_spans=request.return_assistant_mask)
    response = pb.TokenizeChatResponse(token_reuse=reuse, context_length=model.context_length)
    response.ignored.extend(ignored_hints(model, request.template_options))
    _describe(response.result, prompt.ids, request, model.tokenizer)
    for span in prompt.spans:
        response.result.image_spans.add(
            message_index=span.image.message_index,
            part_index=span.image.part_index,
            start=span.start,
            end=span.end,
        )
    if request.return_assistant_mask:
        mask = [False] * len(prompt.ids)
        for own in prompt.sampled:
            mask[own.start : own.stop] = [True] * len(own)
        response.result.assistant_mask.extend(mask)
        for own in prompt.message_spans:
            response.result.message_spans.add(start=own.start, end=own.stop)
    return response


def detokenize(model: ServedModel, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
    check_count(request.sequences, "sequences", LIMITS.max_batch_size, required=True)
    texts = []
    for index, sequence in enumerate(request.sequences):
        stream = TextStream(model.tokenizer, f"sequences[{index}].")
        texts.append(stream.feed(sequence, request.skip_special_tokens) + stream.flush())
    return pb.DetokenizeResponse(texts=texts)


class TextStream:
    """One sequence's decoding. Detokenize is a stream with a single message."""

    def __init__(self, tokenizer: Tokenizer, path: str = "") -> None:
        self._tokenizer = tokenizer
        self._path = path
        self._decoder: Decoder | None = None
        self._skip_special = False

    def feed(
        self, message: pb.TokenSequence | pb.DetokenizeStreamRequest, skip_special: bool | None
    ) -> str:
        context = self._known(message.context_token_ids, "context_token_ids")
        if self._decoder is None:
            self._skip_special = bool(skip_special)
            self._decoder = self._tokenizer.decoder(
                skip_special=self._skip_special, context=context
            )
        elif context or skip_special not in (None, self._skip_special):
            field = "context_token_ids" if context else "skip_special_tokens"
            raise InvalidRequestError("can be set only in the stream's first request", field=field)
        return decode(self._decoder, self._known(message.token_ids, "token_ids"))

    def flush(self) -> str:
        return self._decoder.flush() if self._decoder else ""

    def _known(self, given: Sequence[int], field: str) -> list[int]:
        ids = list(given)
        if unknown := {token_id for token_id in set(ids) if not self._tokenizer.has(token_id)}:
            index = next(index for index, token_id in enumerate(ids) if token_id in unknown)
            raise unknown_id(
                ids[index], f"{self._path}{field}[{index}]", self._tokenizer.vocab_size
            )
        return ids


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
    result.count = len(ids)
    if not request.count_only:
        result.token_ids.extend(ids)
    if request.return_pieces:
        result.pieces.extend(tokenizer.pieces[token_id] for token_id in ids)
    if request.return_spellings:
        result.spellings.extend(tokenizer.spelling(token_id) for token_id in ids)
