"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, Unpack, overload

import grpc.aio

from tokenwire import _batches, _many
from tokenwire import _calls as calls
from tokenwire import options as o
from tokenwire._calls import Audio, PreparedCall, Prompts, Result
from tokenwire._channels import ChannelPool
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
from tokenwire._streams import AsyncStream
from tokenwire.errors import TokenwireError
from tokenwire.v1.audio_pb2 import TranscribeChunk, TranscribeResponse
from tokenwire.v1.model_pb2 import ListedModel, Model
from tokenwire.v1.tokenizer_pb2 import Tokenization


async def _close(pool: ChannelPool) -> None:
    for multiplexer in pool.all_multiplexers:  # Older releases of grpc.aio leave streams running.
        multiplexer.close()
    for channel in pool.channels_to_close():
        await channel.close()


def _begin_closing(pool: ChannelPool, loop: asyncio.AbstractEventLoop) -> None:
    asyncio.run_coroutine_threadsafe(_close(pool), loop)


class AsyncConnection(Connection[grpc.aio.Channel]):
    _grpc = grpc.aio

    async def close(self) -> None:
        """Closes the connections and cancels any open calls, in every event loop."""
        for pool, loop in self._pools_to_close():
            if loop in (None, asyncio.get_running_loop()):
                await _close(pool)
            elif loop:
                with suppress(RuntimeError):  # That loop is closed, and its calls with it.
                    loop.call_soon_threadsafe(_begin_closing, pool, loop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _unary(self, call: PreparedCall[Result]) -> Result:
        return call.read(await self._attempts(call).response())


class AsyncClient(AsyncConnection):
    """`Client` for asyncio. Each event loop that uses it gets connections of its own."""

    async def chat(self, messages: o.Messages, **options: Unpack[o.ChatOptions]) -> ChatReply:
        """Returns the assistant's next turn."""
        return await self._unary(calls.chat(messages, options))

    def chat_stream(
        self, messages: o.Messages, **options: Unpack[o.ChatOptions]
    ) -> AsyncStream[ChatChunk, ChatReply]:
        """Streams the assistant's next turn."""
        call = calls.chat_stream(messages, options)
        return AsyncStream(self._attempts(call, is_stream=True), ChatChunk, call.read)

    def chat_many(
        self,
        conversations: Iterable[o.ChatItem] | AsyncIterable[o.ChatItem],
        *,
        concurrency: int = _many.CONCURRENCY,
        **options: Unpack[o.ChatOptions],
    ) -> AsyncGenerator[ChatReply | TokenwireError, None]:
        """Answers many conversations at once, and yields each one's reply or error, in order.

        An item is a list of messages, or a dict with `messages` and options of its own. Items are
        read as there is room, and `concurrency` run at once. Leaving the loop cancels the rest.
        """
        _many.check_arguments(conversations, concurrency, options)
        batch = self._new_multiplexer(waits_when_full=True)
        answer = partial(self._answer_in_batch, batch)
        return _many.in_order_async(conversations, concurrency, options, answer, batch.close)

    @overload
    async def parse(
        self, messages: o.Messages, schema: type[Result], **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Result]: ...
    @overload
    async def parse(
        self, messages: o.Messages, schema: Mapping[str, Any], **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Any]: ...
    async def parse(
        self, messages: o.Messages, schema: Any, **options: Unpack[o.ChatOptions]
    ) -> ParsedReply[Any]:
        """Forces the answer to fit a JSON schema or a type, such as a dataclass, and reads it."""
        return await self._unary(calls.parse(messages, schema, options))

    async def complete(
        self, prompt: Prompts, **options: Unpack[o.CompletionOptions]
    ) -> CompletionReply:
        """Continues a text or a list of ids, or many of either, which go in several calls."""
        return await self._in_batches(_batches.complete(prompt, options))

    def complete_stream(
        self, prompt: Prompts, **options: Unpack[o.CompletionOptions]
    ) -> AsyncStream[CompletionChunk, CompletionReply]:
        """Streams the continuation of a text or a list of ids, or of a batch of either."""
        call = calls.complete_stream(prompt, options)
        return AsyncStream(self._attempts(call, is_stream=True), CompletionChunk, call.read)

    async def tokenize(self, text: str, **options: Unpack[o.TokenizeOptions]) -> Tokenization:
        """Returns a text's tokens."""
        return await self._unary(calls.tokenize(text, options))

    async def tokenize_batch(
        self, texts: Sequence[str], **options: Unpack[o.TokenizeOptions]
    ) -> list[Tokenization]:
        """Returns the tokens of several texts. A long list goes in several calls."""
        return await self._in_batches(_batches.tokenize(texts, options))

    async def tokenize_chat(
        self, messages: o.Messages, **options: Unpack[o.TokenizeChatOptions]
    ) -> Tokenization:
        """Returns exactly the prompt that `chat` would use."""
        return await self._unary(calls.tokenize_chat(messages, options))

    async def tokenize_chat_batch(
        self, conversations: Iterable[o.ChatItem], **options: Unpack[o.TokenizeChatOptions]
    ) -> list[Tokenization]:
        """Does `tokenize_chat` for items as `chat_many` takes them, in a few calls."""
        return await self._in_batches(_batches.tokenize_chats(conversations, options, self._model))

    async def count(self, text: str, **options: Unpack[o.EncodeOptions]) -> int:
        """Returns how many tokens a text takes."""
        return await self._unary(calls.count(text, options))

    async def truncate(self, text: str, max_tokens: int, **options: Unpack[o.EncodeOptions]) -> str:
        """Returns as much of a text's start as fits in `max_tokens`."""
        return await self._unary(calls.truncate(text, max_tokens, options))

    async def detokenize(
        self, token_ids: Sequence[int], **options: Unpack[o.DetokenizeOptions]
    ) -> str:
        """Returns the text that the ids spell."""
        return await self._unary(calls.detokenize(token_ids, options))

    async def detokenize_chat(
        self,
        messages: o.Messages,
        token_ids: Sequence[int],
        **options: Unpack[o.DetokenizeChatOptions],
    ) -> ChatReply:
        """Reads ids that were sampled elsewhere as the reply that `chat` would have returned."""
        return await self._unary(calls.detokenize_chat(messages, token_ids, options))

    async def embed(self, inputs: Prompts, **options: Unpack[o.EmbedOptions]) -> EmbedReply:
        """Returns a vector for each text or list of ids. A long list goes in several calls."""
        return await self._in_batches(_batches.embed(inputs, options))

    async def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[o.RerankOptions]
    ) -> RerankReply:
        """Orders documents by how well they answer a query. A long list goes in several calls."""
        return await self._in_batches(_batches.rerank(query, documents, options))

    async def classify(
        self, inputs: _batches.Inputs, **options: Unpack[o.ClassifyOptions]
    ) -> ClassifyReply:
        """Labels or scores each text, list of ids or chat. A long list goes in several calls."""
        return await self._in_batches(_batches.classify(inputs, options))

    async def transcribe(
        self, audio: Audio, **options: Unpack[o.TranscribeOptions]
    ) -> TranscribeResponse:
        """Returns what is said in an audio file, which is given as its bytes, its path or open."""
        return await self._unary(calls.transcribe(audio, options))

    def transcribe_stream(
        self, audio: Audio, **options: Unpack[o.TranscribeOptions]
    ) -> AsyncStream[TranscribeChunk, TranscribeResponse]:
        """Streams the segments of a transcript, in order."""
        call = calls.transcribe_stream(audio, options)
        return AsyncStream(self._attempts(call, is_stream=True), lambda chunk: chunk, call.read)

    async def list_models(self, **options: Unpack[o.CallOptions]) -> list[ListedModel]:
        """Returns every name that `model` may be: the model's, and its adapters'."""
        return await self._unary(calls.list_models(options))

    async def get_model(self, **options: Unpack[o.ModelOptions]) -> Model:
        """Describes the served model."""
        return await self._unary(calls.get_model(options))

    async def _in_batches(self, batches: _batches.Batches[Result]) -> Result:
        responses = {}
        for first, call in batches.calls.items():
            with _batches.counting_from(first):
                responses[first] = await self._unary(call)
        return batches.join(responses)
