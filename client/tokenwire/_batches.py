"""The methods whose long list goes in several calls, and the joining of their replies. No I/O."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tokenwire import options
from tokenwire._calls import (
    Options,
    PreparedCall,
    Prompts,
    Result,
    chat_item,
    checked_fields,
    tokenize_chat,
)
from tokenwire._replies import ChatReply, ClassifyReply, CompletionReply, EmbedReply, RerankReply
from tokenwire.errors import TokenwireError
from tokenwire.v1.completion_pb2 import CompletionResponse
from tokenwire.v1.conversation_pb2 import Message, TemplateOptions
from tokenwire.v1.embedding_pb2 import (
    ClassifyInput,
    ClassifyResponse,
    EmbedResponse,
    RankedDocument,
    RerankResponse,
)
from tokenwire.v1.generation_pb2 import WeightsChange
from tokenwire.v1.tokenizer_pb2 import Tokenization, TokenizeChatBatchRequest
from tokenwire.wire import requests, retrieval
from tokenwire.wire.fields import Fields, as_list, as_string, as_token_ids
from tokenwire.wire.messages import read_message, read_tool
from tokenwire.wire.requests import read_prompts

Inputs = Prompts | options.Messages | Sequence[options.Messages]
_MESSAGE_TYPES = (Mapping, Message, ChatReply)
_Item = TypeVar("_Item")
_MAX_ITEMS = 1024
_MAX_BYTES = 4 << 20
_INDEXED = re.compile(r"^(inputs|documents|texts|prompts|chats)\[(\d+)\]")


@dataclass(frozen=True)
class Batches(Generic[Result]):
    calls: dict[int, PreparedCall[Any]]
    """By the position of each call's first item in the caller's list."""
    join: Callable[[dict[int, Any]], Result]
    """Makes one result from the responses, which have the same keys as `calls`."""


@contextmanager
def counting_from(first: int) -> Iterator[None]:
    """Rewrites an error's index within one batch as the index in the caller's whole list."""
    try:
        yield
    except TokenwireError as error:
        error.field = _INDEXED.sub(
            lambda found: f"{found[1]}[{int(found[2]) + first}]", error.field
        )
        raise


def complete(prompt: Prompts, given: Options) -> Batches[CompletionReply]:
    body, calls = checked_fields(given, options.CompletionOptions, prompt=prompt), {}
    prompts, n = read_prompts(body, "prompt"), max(body.integer("n") or 1, 1)
    # An empty list is sent too, for the server to refuse.
    for first, batch in [*_split(prompts, lambda prompt: prompt.ByteSize(), n)] or [(0, [])]:
        request = requests.completion_request(Fields({**body.data, "prompt": []}))
        request.prompts.extend(batch)
        if first:  # It is for the first prompt alone.
            request.ClearField("kv_transfer_params")
        calls[first] = PreparedCall("completion", "Complete", request, given, _unchanged)

    def join(responses: dict[int, CompletionResponse]) -> CompletionReply:
        whole, *others = responses.values()
        for response in others:
            for choice in response.choices:
                choice.index = len(whole.choices)
                if response.weights_version != whole.weights_version:
                    _begin_with_version(choice, response.weights_version)
                whole.choices.append(choice)
            for field, count in response.usage.ListFields():
                setattr(whole.usage, field.name, getattr(whole.usage, field.name) + count)
        return CompletionReply(whole)

    return Batches(calls, join)


def _begin_with_version(choice: Any, version: str) -> None:
    if not choice.weights_changes or choice.weights_changes[0].token_index:
        choice.weights_changes.insert(0, WeightsChange(weights_version=version))


def tokenize(texts: Sequence[str], given: Options) -> Batches[list[Tokenization]]:
    body, calls = checked_fields(given, options.TokenizeOptions), {}
    for first, batch in _split(_texts(texts, "texts"), lambda text: len(text.encode())):
        request = requests.tokenize_request(body, batch)
        calls[first] = PreparedCall("tokenizer", "Tokenize", request, given, _unchanged)
    return Batches(calls, lambda parts: [item for part in parts.values() for item in part.results])


def tokenize_chats(
    conversations: Iterable[options.ChatItem], given: Options, model: str
) -> Batches[list[Tokenization]]:
    """`model` is for the conversations that name none."""
    checked_fields(given, options.TokenizeChatOptions)
    chats, calls = [], {}
    for index, item in enumerate(conversations):
        try:
            chats.append(chat := chat_item(tokenize_chat, item, given).request)
        except TokenwireError as error:
            error.field = f"chats[{index}].{error.field}".rstrip(".")
            raise
        chat.model = chat.model or model
    for first, batch in _split(chats, lambda chat: chat.ByteSize()):
        request = TokenizeChatBatchRequest(chats=batch)
        calls[first] = PreparedCall("tokenizer", "TokenizeChatBatch", request, given, _unchanged)
    return Batches(
        calls, lambda parts: [item.result for part in parts.values() for item in part.results]
    )


def embed(inputs: Prompts, given: Options) -> Batches[EmbedReply]:
    body, calls = checked_fields(given, options.EmbedOptions, inputs=inputs), {}
    for first, batch in _split(read_prompts(body, "inputs"), lambda prompt: prompt.ByteSize()):
        request = retrieval.embed_request(body)
        request.inputs.extend(batch)
        calls[first] = PreparedCall("embedding", "Embed", request, given, _unchanged)

    def join(responses: dict[int, EmbedResponse]) -> EmbedReply:
        embeddings = [item for response in responses.values() for item in response.embeddings]
        cut = {index: item.cut_tokens for index, item in enumerate(embeddings) if item.cut_tokens}
        return EmbedReply([item.values[:] for item in embeddings], responses.values(), cut)

    return Batches(calls, join)


def rerank(query: str, documents: Sequence[str], given: Options) -> Batches[RerankReply]:
    body, calls = checked_fields(given, options.RerankOptions, query=query), {}
    for first, batch in _split(_texts(documents, "documents"), lambda text: len(text.encode())):
        request = retrieval.rerank_request(body)
        request.documents.extend(batch)
        if (limit := body.integer("max_document_tokens")) is not None:
            request.max_document_tokens = limit
        calls[first] = PreparedCall("embedding", "Rerank", request, given, _unchanged)

    def join(responses: dict[int, RerankResponse]) -> RerankReply:
        results, cut = [], dict[int, int]()
        for first, response in responses.items():
            results += [
                RankedDocument(index=first + r.index, score=r.score) for r in response.results
            ]
            cut |= {first + index: count for index, count in response.cut_tokens.items()}
        results.sort(key=lambda ranked: (-ranked.score, ranked.index))
        return RerankReply(results[: body.integer("top_n")], responses.values(), cut)

    return Batches(calls, join)


def classify(inputs: Inputs, given: Options) -> Batches[ClassifyReply]:
    body, calls = checked_fields(given, options.ClassifyOptions), {}
    items = [inputs] if isinstance(inputs, str) else as_list(inputs, "inputs")
    if items and (isinstance(items[0], _MESSAGE_TYPES) or not hasattr(items[0], "__len__")):
        items = [items]  # One chat, or one list of ids.
    read = [_classify_input(item, f"inputs[{n}]", body) for n, item in enumerate(items)]
    for first, batch in _split(read, lambda item: item.ByteSize()):
        request = retrieval.classify_request(body)
        request.inputs.extend(batch)
        request.template_options.MergeFrom(
            TemplateOptions(
                add_generation_prompt=body.boolean("add_generation_prompt"),
                kwargs=body.json_text("chat_template_kwargs"),
            )
        )
        calls[first] = PreparedCall("embedding", "Classify", request, given, _unchanged)

    def join(responses: dict[int, ClassifyResponse]) -> ClassifyReply:
        results = [result for response in responses.values() for result in response.results]
        cut = {index: item.cut_tokens for index, item in enumerate(results) if item.cut_tokens}
        reply = ClassifyReply(results, responses.values(), cut)
        reply.labels = responses[0].labels[:] if responses else []
        return reply

    return Batches(calls, join)


def _classify_input(item: Any, field: str, body: Fields) -> ClassifyInput:
    tools = [read_tool(*tool) for tool in body.items("tools")]
    if isinstance(item, str):
        return ClassifyInput(text=as_string(item, field), tools=tools)
    if (items := as_list(item, field)) and isinstance(items[0], _MESSAGE_TYPES):
        messages = [read_message(each, f"{field}.messages[{n}]") for n, each in enumerate(items)]
        return ClassifyInput(messages=messages, tools=tools)
    return ClassifyInput(token_ids=as_token_ids(items, field), tools=tools)


def _texts(texts: Sequence[str], field: str) -> list[str]:
    return [as_string(text, f"{field}[{n}]") for n, text in enumerate(as_list(texts, field))]


def _split(
    items: list[_Item], size_of: Callable[[_Item], int], weight: int = 1
) -> Iterator[tuple[int, list[_Item]]]:
    """`weight` is how many items each one counts as."""
    most, first, size = _MAX_ITEMS // weight, 0, 0
    for index, item in enumerate(items):
        item_size = size_of(item)
        if index > first and (index - first >= most or size + item_size > _MAX_BYTES):
            yield first, items[first:index]
            first, size = index, 0
        size += item_size
    if items:
        yield first, items[first:]


def _unchanged(response: Any) -> Any:
    return response
