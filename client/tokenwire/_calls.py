"""Each client method as a request and the reading of its response, with no I/O."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from tokenwire import options
from tokenwire._replies import ChatReply, CompletionReply, ParsedReply
from tokenwire._schemas import schema_and_reader
from tokenwire._settings import checked_metadata, checked_timeout
from tokenwire.errors import InvalidRequestError, ParseError, TooLargeError
from tokenwire.v1.audio_pb2 import TranscribeRequest, TranscribeResponse
from tokenwire.v1.chat_pb2 import ChatResponse
from tokenwire.v1.model_pb2 import GetModelRequest, ListedModel, ListModelsRequest, Model
from tokenwire.v1.tokenizer_pb2 import DetokenizeRequest, Tokenization, TokenSequence
from tokenwire.wire import requests
from tokenwire.wire.constants import MAX_REQUEST_BYTES
from tokenwire.wire.fields import Fields, as_string, as_token_ids, refuse_type
from tokenwire.wire.fold import fold_chat, fold_completion, fold_transcript

Result = TypeVar("Result")
Options = Mapping[str, Any]
Audio = bytes | str | os.PathLike[str] | BinaryIO
Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]


@dataclass(frozen=True)
class PreparedCall(Generic[Result]):
    """An RPC that is ready to send, which the blocking and the asyncio client run alike."""

    service: str
    method: str
    request: Any
    options: Options
    read: Callable[[Any], Result]
    """Makes the method's result from the response, or from the list of a stream's chunks."""


def checked_fields(given: Options, allowed: Any, **positional: Any) -> Fields:
    if unknown := given.keys() - allowed.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return Fields({**given, **positional})


def chat(messages: options.Messages, given: Options) -> PreparedCall[ChatReply]:
    request = requests.chat_request(checked_fields(given, options.ChatOptions, messages=messages))
    return PreparedCall("chat", "Chat", request, given, ChatReply)


def chat_item(
    prepare: Callable[[options.Messages, Options], PreparedCall[Result]],
    item: options.ChatItem,
    shared: Options,
) -> PreparedCall[Result]:
    """One of many conversations. Whatever is wrong with it is an InvalidRequestError."""
    if not isinstance(item, Mapping):
        return prepare(item, shared)
    given = {**shared, **{key: value for key, value in item.items() if value is not None}}
    messages = Fields(given).require("messages").data["messages"]
    del given["messages"]
    try:
        checked_metadata(given.get("metadata"))
        checked_timeout(given.get("timeout"))
        return prepare(messages, given)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(str(error)) from None


def chat_stream(messages: options.Messages, given: Options) -> PreparedCall[ChatReply]:
    request = chat(messages, given).request
    return PreparedCall(
        "chat", "ChatStream", request, given, lambda chunks: ChatReply(fold_chat(chunks))
    )


def parse(
    messages: options.Messages, schema: Any, given: Options
) -> PreparedCall[ParsedReply[Any]]:
    if given.get("response_format") or given.get("structured_outputs"):
        raise InvalidRequestError(
            "cannot be given to parse(), which sets it", field="response_format"
        )
    schema, load = schema_and_reader(schema)

    def read(response: ChatResponse) -> ParsedReply[Any]:
        return ParsedReply(response, list(map(value_of, ChatReply(response).choices)))

    def value_of(reply: ChatReply) -> Any:
        if reply.finish_reason == "length":
            raise ParseError(f"the reply was cut off after {reply.usage.completion_tokens} tokens")
        try:
            return load(reply.text)
        except ValueError as error:
            raise ParseError(f"the reply does not fit the schema: {error}") from error

    request = chat(messages, {**given, "structured_outputs": {"json": schema}}).request
    return PreparedCall("chat", "Chat", request, given, read)


def complete_stream(prompt: Prompts, given: Options) -> PreparedCall[CompletionReply]:
    def read(chunks: Any) -> CompletionReply:
        return CompletionReply(fold_completion(chunks))

    body = checked_fields(given, options.CompletionOptions, prompt=prompt)
    request = requests.completion_request(body)
    return PreparedCall("completion", "CompleteStream", request, given, read)


def _tokenize(
    text: str, body: Fields, read: Callable[[Tokenization], Result]
) -> PreparedCall[Result]:
    request = requests.tokenize_request(body, [as_string(text, "texts[0]")])
    return PreparedCall(
        "tokenizer", "Tokenize", request, body.data, lambda reply: read(reply.results[0])
    )


def tokenize(text: str, given: Options) -> PreparedCall[Tokenization]:
    return _tokenize(text, checked_fields(given, options.TokenizeOptions), lambda result: result)


def count(text: str, given: Options) -> PreparedCall[int]:
    body = checked_fields(given, options.EncodeOptions, count_only=True)
    return _tokenize(text, body, lambda result: result.count)


def truncate(text: str, max_tokens: int, given: Options) -> PreparedCall[str]:
    def read(result: Tokenization) -> str:
        return result.truncated_text if result.HasField("truncated_text") else text

    body = checked_fields(given, options.EncodeOptions, count_only=True, max_tokens=max_tokens)
    return _tokenize(text, body, read)


def tokenize_chat(messages: options.Messages, given: Options) -> PreparedCall[Tokenization]:
    body = checked_fields(given, options.TokenizeChatOptions, messages=messages)
    request = requests.tokenize_chat_request(body)
    return PreparedCall("tokenizer", "TokenizeChat", request, given, lambda reply: reply.result)


def detokenize(token_ids: Sequence[int], given: Options) -> PreparedCall[str]:
    body = checked_fields(given, options.DetokenizeOptions)
    sequence = TokenSequence(
        token_ids=as_token_ids(token_ids, "token_ids"),
        context_token_ids=body.token_ids("context_token_ids"),
    )
    request = DetokenizeRequest(
        sequences=[sequence], skip_special_tokens=body.boolean("skip_special_tokens")
    )
    return PreparedCall("tokenizer", "Detokenize", request, given, lambda reply: reply.texts[0])


def detokenize_chat(
    messages: options.Messages, token_ids: Sequence[int], given: Options
) -> PreparedCall[ChatReply]:
    body = checked_fields(
        given, options.DetokenizeChatOptions, messages=messages, token_ids=token_ids
    )
    return PreparedCall(
        "tokenizer", "DetokenizeChat", requests.detokenize_chat_request(body), given, ChatReply
    )


def transcribe(audio: Audio, given: Options) -> PreparedCall[TranscribeResponse]:
    body = checked_fields(given, options.TranscribeOptions)
    request = TranscribeRequest(
        audio=_bytes_of(audio),
        language=body.string("language"),
        translate=body.boolean("translate"),
        prompt=body.string("prompt"),
        timestamps=body.boolean("timestamps"),
        temperature=body.number("temperature"),
        seed=body.integer("seed", bits=64),
        priority=body.integer("priority"),
    )
    return PreparedCall("audio", "Transcribe", request, given, lambda response: response)


def transcribe_stream(audio: Audio, given: Options) -> PreparedCall[TranscribeResponse]:
    return replace(transcribe(audio, given), method="TranscribeStream", read=fold_transcript)


def _bytes_of(audio: Audio) -> bytes:
    """Of a file that is too large, no more is read than shows that."""
    try:
        if isinstance(audio, str | os.PathLike):
            with Path(audio).open("rb") as file:
                return _bytes_of(file)
        data = audio.read(MAX_REQUEST_BYTES + 1) if hasattr(audio, "read") else audio
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"cannot be read: {error}", field="audio") from None
    if not isinstance(data, bytes | bytearray):
        refuse_type(data, "a file's bytes, its path, or the file opened with 'rb'", "audio")
    if len(data) > MAX_REQUEST_BYTES:
        problem = f"is over the limit of {MAX_REQUEST_BYTES} bytes; compress it, as to Opus or MP3"
        raise TooLargeError(problem, field="audio", numbers={"limit": MAX_REQUEST_BYTES})
    return bytes(data)


def get_model(given: Options) -> PreparedCall[Model]:
    checked_fields(given, options.ModelOptions)
    return PreparedCall("model", "GetModel", GetModelRequest(), given, lambda model: model)


def list_models(given: Options) -> PreparedCall[list[ListedModel]]:
    checked_fields(given, options.CallOptions)
    return PreparedCall(
        "model", "ListModels", ListModelsRequest(), given, lambda reply: list(reply.models)
    )
