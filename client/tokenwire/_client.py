"""The blocking client."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack, overload

import grpc

from tokenwire import _batches, _many
from tokenwire import _calls as calls
from tokenwire import options as o
from tokenwire._calls import Audio, PreparedCall, Prompts, Result
from tokenwire._chunks import ChatChunk, CompletionChunk
from tokenwire._connection import Connection
from tokenwire._replies import (
    ChatReply,
    ClassifyReply,
    CompletionReply,
    EmbedReply,
    ParsedReply,
    RerankReply,
)
from tokenwire._streams import Stream
from tokenwire.errors import TokenwireError
from tokenwire.v1.audio_pb2 import TranscribeChunk, TranscribeResponse
from tokenwire.v1.model_pb2 import ListedModel, Model
from tokenwire.v1.tokenizer_pb2 import Tokenization


class BlockingConnection(Connection[grpc.Channel]):
    _grpc = grpc

    def close(self) -> None:
        """Closes the connection and cancels any open calls."""
        for pool, _ in self._pools_to_close():
            for channel in pool.channels_to_close():
                channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(self, call: PreparedCall[Result]) -> Result:
        attempts = self._attempts(call)
        while True:
            try:
                return call.read(attempts.send())
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))


class Client(BlockingConnection):
    """Calls a Tokenwire server. One client may be shared by many threads."""

    def chat(self, messages: o.Messages, **options: Unpack[o.ChatOptions]) -> ChatReply:
        """Returns the assistant's next turn."""
        return self._unary(calls.chat(messages, options))

    def chat_stream(
        self, messages: o.Messages, **options: Unpack[o.ChatOptions]
    ) -> Stream[ChatChunk, ChatReply]:
        """Streams the assistant's next turn."""
        call = calls.chat_stream(messages, options)
        return Stream(self._attempts(call, is_stream=True), ChatChunk, call.read)

    def chat_many(
        self,
        conversations: Iterable[o.ChatItem],
        *,
        concurrency: int = _many.CONCURRENCY,
        **options: Unpack[o.ChatOptions],
    ) -> Generator[ChatReply | TokenwireError, None, None]:
        """Answers many conversations at once, and yields each one's reply or error, in order.

        An item is a list of messages, or a dict with `messages` and options of its own. Items are
        read as there is room, and `concurrency` run at once. Leaving the loop cancels the rest.
        """
        _many.check_arguments(conversations, concurrency, options)
        batch = self._new_multiplexer(waits_when_full=True)
        answer = partial(self._answer_in_batch, batch)
        return _many.in_order(conversations, concurrency, options, answer, batch.close)

    @overload
    def parse(
        self, messages: o.Messages, schema: type[Result], **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Result]: ...
    @overload
    def parse(
        self, messages: o.Messages, schema: Mapping[str, Any], **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Any]: ...
    def parse(
        self, messages: o.Messages, schema: Any, **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Any]:
        """Forces the answer to fit a JSON schema or a type, such as a dataclass, and reads it."""
        return self._unary(calls.parse(messages, schema, options))

    def complete(self, prompt: Prompts, **options: Unpack[o.CompletionOptions]) -> CompletionReply:
        """Continues a text or a list of ids, or many of either, which go in several calls."""
        return self._in_batches(_batches.complete(prompt, options))

    def complete_stream(
        self, prompt: Prompts, **options: Unpack[o.CompletionOptions]
    ) -> Stream[CompletionChunk, CompletionReply]:
        """Streams the continuation of a text or a list of ids, or of a batch of either."""
        call = calls.complete_stream(prompt, options)
        return Stream(self._attempts(call, is_stream=True), CompletionChunk, call.read)

    def tokenize(self, text: str, **options: Unpack[o.TokenizeOptions]) -> Tokenization:
        """Returns a text's tokens."""
        return self._unary(calls.tokenize(text, options))

    def tokenize_batch(
        self, texts: Sequence[str], **options: Unpack[o.TokenizeOptions]
    ) -> list[Tokenization]:
        """Returns the tokens of several texts. A long list goes in several calls."""
        return self._in_batches(_batches.tokenize(texts, options))

    def tokenize_chat(
        self, messages: o.Messages, **options: Unpack[o.TokenizeChatOptions]
    ) -> Tokenization:
        """Returns exactly the prompt that `chat` would use."""
        return self._unary(calls.tokenize_chat(messages, options))

    def tokenize_chat_batch(
        self, conversations: Iterable[o.ChatItem], **options: Unpack[o.TokenizeChatOptions]
    ) -> list[Tokenization]:
        """Does `tokenize_chat` for items as `chat_many` takes them, in a few calls."""
        return self._in_batches(_batches.tokenize_chats(conversations, options, self._model))

    def count(self, text: str, **options: Unpack[o.EncodeOptions]) -> int:
        """Returns how many tokens a text takes."""
        return self._unary(calls.count(text, options))

    def truncate(self, text: str, max_tokens: int, **options: Unpack[o.EncodeOptions]) -> str:
        """Returns as much of a text's start as fits in `max_tokens`."""
        return self._unary(calls.truncate(text, max_tokens, options))

    def detokenize(self, token_ids: Sequence[int], **options: Unpack[o.DetokenizeOptions]) -> str:
        """Returns the text that the ids spell."""
        return self._unary(calls.detokenize(token_ids, options))

    def detokenize_chat(
        self,
        messages: o.Messages,
        token_ids: Sequence[int],
        **options: Unpack[o.DetokenizeChatOptions],
    ) -> ChatReply:
        """Reads ids that were sampled elsewhere as the reply that `chat` would have returned."""
        return self._unary(calls.detokenize_chat(messages, token_ids, options))

    def embed(self, inputs: Prompts, **options: Unpack[o.EmbedOptions]) -> EmbedReply:
        """Returns a vector for each text or list of ids. A long list goes in several calls."""
        return self._in_batches(_batches.embed(inputs, options))

    def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[o.RerankOptions]
    ) -> RerankReply:
        """Orders documents by how well they answer a query. A long list goes in several calls."""
        return self._in_batches(_batches.rerank(query, documents, options))

    def classify(
        self, inputs: _batches.Inputs, **options: Unpack[o.ClassifyOptions]
    ) -> ClassifyReply:
        """Labels or scores each text, list of ids or chat. A long list goes in several calls."""
        return self._in_batches(_batches.classify(inputs, options))

    def transcribe(
        self, audio: Audio, **options: Unpack[o.TranscribeOptions]
    ) -> TranscribeResponse:
        """Returns what is said in an audio file, which is given as its bytes, its path or open."""
        return self._unary(calls.transcribe(audio, options))

    def transcribe_stream(
        self, audio: Audio, **options: Unpack[o.TranscribeOptions]
    ) -> Stream[TranscribeChunk, TranscribeResponse]:
        """Streams the segments of a transcript, in order."""
        call = calls.transcribe_stream(audio, options)
        return Stream(self._attempts(call, is_stream=True), lambda chunk: chunk, call.read)

    def list_models(self, **options: Unpack[o.CallOptions]) -> list[ListedModel]:
        """Returns every name that `model` may be: the model's, and its adapters'."""
        return self._unary(calls.list_models(options))

    def get_model(self, **options: Unpack[o.ModelOptions]) -> Model:
        """Describes the served model."""
        return self._unary(calls.get_model(options))

    def _in_batches(self, batches: _batches.Batches[Result]) -> Result:
        responses = {}
        for first, call in batches.calls.items():
            with _batches.counting_from(first):
                responses[first] = self._unary(call)
        return batches.join(responses)
