"""Whole replies, with shortcuts to their first choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenwire.v1 import generation_pb2
from tokenwire.v1.chat_pb2 import ChatResponse
from tokenwire.v1.completion_pb2 import CompletionResponse
from tokenwire.v1.conversation_pb2 import Message, ToolCall
from tokenwire.v1.embedding_pb2 import RankedDocument
from tokenwire.wire.constants import FINISH_NAMES, FinishName

_Response = TypeVar("_Response", ChatResponse, CompletionResponse)
_Item = TypeVar("_Item")
_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True)
class _Reply(Generic[_Response]):
    response: _Response
    """The proto message, with every choice and field."""

    @property
    def finish_reason(self) -> FinishName:
        return FINISH_NAMES[self.response.choices[0].finish_reason]

    @property
    def logprobs(self) -> Sequence[generation_pb2.TokenLogprob]:
        return self.response.choices[0].logprobs

    @property
    def usage(self) -> generation_pb2.Usage:
        return self.response.usage

    @property
    def weights_version(self) -> str:
        """The version of the weights that gave the first token."""
        return self.response.weights_version

    @property
    def weights_changes(self) -> Sequence[generation_pb2.WeightsChange]:
        """Where later weights took over. Empty unless the reply spans an update."""
        return self.response.choices[0].weights_changes


class ChatReply(_Reply[ChatResponse]):
    """The assistant's turn. Append it to the conversation as it is."""

    @property
    def message(self) -> Message:
        return self.response.choices[0].message

    @property
    def text(self) -> str:
        return self.message.content

    @property
    def reasoning(self) -> str:
        return self.message.reasoning

    @property
    def tool_calls(self) -> Sequence[ToolCall]:
        return self.message.tool_calls

    @property
    def token_ids(self) -> list[int]:
        """The sampled ids. Empty unless the call set `return_token_ids`."""
        return list(self.message.token_ids)

    @property
    def prompt_token_ids(self) -> list[int]:
        """The exact prompt. Empty unless the call set `return_token_ids`."""
        return list(self.response.prompt_token_ids)


@dataclass(frozen=True)
class ParsedReply(ChatReply, Generic[_Parsed]):
    """A reply whose text was read as JSON."""

    parsed: _Parsed


class CompletionReply(_Reply[CompletionResponse]):
    """The continuation of a prompt."""

    @property
    def text(self) -> str:
        return self.response.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        """The sampled ids. Empty unless the call set `return_token_ids`."""
        return list(self.response.choices[0].token_ids)


class _Results(list[_Item]):
    def __init__(
        self, items: list[_Item], usage: generation_pb2.Usage, cut_tokens: dict[int, int]
    ) -> None:
        super().__init__(items)
        self.usage = usage
        self.cut_tokens = cut_tokens
        """For the index of each input that was truncated, how many tokens it lost."""


class EmbedReply(_Results[list[float]]):
    """A list with each input's vector, in order."""


class RerankReply(_Results[RankedDocument]):
    """A list with each document's `index` and `score`, the best first."""
