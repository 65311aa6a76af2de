"""Whole replies. Each stands for one choice, the first unless it was taken from `choices`."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NoReturn, Self, TypeVar

from tokenwire.v1 import generation_pb2
from tokenwire.v1.chat_pb2 import ChatResponse
from tokenwire.v1.completion_pb2 import CompletionResponse
from tokenwire.v1.conversation_pb2 import Message, ToolCall
from tokenwire.v1.embedding_pb2 import Classification, RankedDocument
from tokenwire.wire.constants import FINISH_NAMES, FinishName

_Response = TypeVar("_Response", ChatResponse, CompletionResponse)
_Item = TypeVar("_Item")
_Parsed = TypeVar("_Parsed")


class _Reply(Generic[_Response]):
    def __init__(self, response: _Response, index: int = 0) -> None:
        self.response: _Response = response
        """The proto message, with every choice and field."""
        self.index = index
        """Which of the response's choices this is."""

    @property
    def choices(self) -> list[Self]:
        """A reply for each choice: the `n` of the first prompt, then those of the next."""
        return [self._at(index) for index in range(len(self.response.choices))]

    @property
    def finish_reason(self) -> FinishName:
        return FINISH_NAMES[self.response.choices[self.index].finish_reason]

    @property
    def logprobs(self) -> Sequence[generation_pb2.TokenLogprob]:
        return self.response.choices[self.index].logprobs

    @property
    def usage(self) -> generation_pb2.Usage:
        """Of the whole call."""
        return self.response.usage

    @property
    def weights_version(self) -> str:
        """The version of the weights that gave the first token."""
        return self.response.weights_version

    @property
    def weights_changes(self) -> Sequence[generation_pb2.WeightsChange]:
        """Where later weights took over. Empty unless the reply spans an update."""
        return self.response.choices[self.index].weights_changes

    @property
    def routed_experts(self) -> bytes:
        """A file for `numpy.load`. Empty unless the call set `return_routed_experts`."""
        return self.response.choices[self.index].routed_experts

    @property
    def kv_transfer_params(self) -> dict[str, Any] | None:
        """From a prefill server, what to send to the decode server."""
        return json.loads(self.response.kv_transfer_params or "null")  # type: ignore[no-any-return]

    def _at(self, index: int) -> Self:
        return type(self)(self.response, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.response, self.index)


class ChatReply(_Reply[ChatResponse], dict[str, Any]):
    """The assistant's turn. Append it to the conversation as it is.

    It is also that message as a read-only dict in OpenAI's shape, so a history saves as JSON.
    """

    def __init__(self, response: ChatResponse, index: int = 0) -> None:
        super().__init__(response, index)
        dict.__init__(self, self.to_dict())

    @property
    def message(self) -> Message:
        return self.response.choices[self.index].message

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

    def to_dict(self) -> dict[str, Any]:
        """The message as a plain dict, which gives the same prompt as the reply does."""
        data: dict[str, Any] = {"role": "assistant", "content": None}
        for field, value in self.message.ListFields():
            if field.name == "tool_calls":
                data["tool_calls"] = list(map(_call_as_dict, value))
            elif field.containing_oneof and field.containing_oneof.name == "stop_reason":
                data["stop_reason"] = value
            else:
                data[field.name] = value[:] if field.name == "token_ids" else value
        return data

    def _refuse_change(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a reply cannot be changed; change a copy from its to_dict()")

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class ParsedReply(ChatReply, Generic[_Parsed]):
    """A reply whose text was read as JSON."""

    def __init__(self, response: ChatResponse, values: Sequence[_Parsed], index: int = 0) -> None:
        super().__init__(response, index)
        self._values = values
        self.parsed = values[index]

    def _at(self, index: int) -> Self:
        return type(self)(self.response, self._values, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.response, self._values, self.index)


class CompletionReply(_Reply[CompletionResponse]):
    """The continuation of a prompt."""

    @property
    def text(self) -> str:
        return self.response.choices[self.index].text

    @property
    def token_ids(self) -> list[int]:
        """The sampled ids. Empty unless the call set `return_token_ids`."""
        return list(self.response.choices[self.index].token_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompletionReply) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"CompletionReply(text={self.text!r}, finish_reason={self.finish_reason!r})"


class _Results(list[_Item]):
    def __init__(
        self, items: list[_Item], responses: Iterable[Any], cut_tokens: dict[int, int]
    ) -> None:
        super().__init__(items)
        count, self.weights_version = 0, ""
        for response in responses:
            count += response.usage.prompt_tokens
            self.weights_version = response.weights_version
        self.usage = generation_pb2.Usage(prompt_tokens=count, total_tokens=count)
        self.cut_tokens = cut_tokens
        """For the index of each input that was truncated, how many tokens it lost."""


class EmbedReply(_Results[list[float]]):
    """A list with each input's vector, in order."""


class RerankReply(_Results[RankedDocument]):
    """A list with each document's `index` and `score`, the best first."""


class ClassifyReply(_Results[Classification]):
    """A list with each input's `label`, `probabilities` and raw `scores`, in order."""

    labels: list[str]
    """The names of the classes, in the order of those values."""
