"""Borrows a tool-call or reasoning parser from the installed vLLM, by its name there."""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.reading.literals import is_json
from tokenwire_server.formats.stages import Sink, Stage, ThinkingStage
from tokenwire_server.formats.syntax import Delimiters
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.base import Tokenizer


class _Borrowed:
    def __init__(self, flag: str, tokenizer: Tokenizer, vllm_tokenizer: Any, **name: str) -> None:
        self.tokenizer = tokenizer
        self.vllm_tokenizer = vllm_tokenizer
        try:
            self.kind = ParserManager.get_parser(enable_auto_tools=True, **name)
            self.example = self.kind(vllm_tokenizer)
        except Exception as error:
            raise StartupError(f"vLLM cannot provide {flag}: {one_line(error)}") from None


class VllmCalls:
    def __init__(self, name: str, tokenizer: Tokenizer, vllm_tokenizer: Any) -> None:
        flag = f"--tool-call-parser vllm:{name}"
        self._borrowed = _Borrowed(flag, tokenizer, vllm_tokenizer, tool_parser_name=name)

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return _Adapter(self._borrowed, sink, sink, tools, None)


class VllmThinking:
    def __init__(self, name: str, tokenizer: Tokenizer, vllm_tokenizer: Any) -> None:
        flag = f"--reasoning-parser vllm:{name}"
        self._borrowed = _Borrowed(flag, tokenizer, vllm_tokenizer, reasoning_parser_name=name)
        parser = self._borrowed.example.reasoning_parser
        self.block = Delimiters(parser.reasoning_start_str, parser.reasoning_end_str)
        if not all(self.block):
            raise StartupError(f"{flag} cannot be used: it has no markers around its reasoning.")

    def parser(self, sink: Sink, answer: Stage, prompt_ids: Sequence[int]) -> ThinkingStage:
        return _Adapter(self._borrowed, sink, answer, (), list(prompt_ids))


class _Adapter:
    def __init__(
        self,
        borrowed: _Borrowed,
        sink: Sink,
        answer: Stage,
        tools: Sequence[Function],
        prompt_ids: list[int] | None,
    ) -> None:
        self._tokenizer = borrowed.tokenizer
        self._sink = sink
        self._answer = answer
        self._prompt_ids = prompt_ids or []
        options = {"tools": [tool.as_openai_tool() for tool in tools]} if tools else {}
        request = ChatCompletionRequest(messages=[], **options)
        self._parser = borrowed.kind(borrowed.vllm_tokenizer, request.tools)
        self._request = self._parser.adjust_request(request)
        self._call_index: int | None = None
        self._arguments: list[str] = []
        self.thinking = False

    def feed(self, text: str, token_id: int | None = None) -> None:
        shown = text
        if token_id in self._tokenizer.special_ids and not self._request.skip_special_tokens:
            shown = self._tokenizer.pieces[token_id].decode()
        delta = self._parse(shown, [] if token_id is None else [token_id], finished=False)
        if delta and delta.content == shown and not delta.tool_calls:
            self.thinking = False
            self._answer.feed(text, token_id)
        elif delta:
            self._emit(delta)

    def finish(self, stopped: bool) -> None:
        if delta := self._parse("", [], finished=True):
            self._emit(delta)
        self._end_call()
        self._answer.finish(stopped)

    def _end_call(self) -> None:
        """vLLM's parsers do not say where a call ends, so whole JSON is taken to show it."""
        if is_json("".join(self._arguments)):
            self._sink.end_call()
        self._arguments.clear()

    def _parse(self, text: str, token_ids: list[int], finished: bool) -> Any:
        return self._parser.parse_delta(
            text, token_ids, self._request, self._prompt_ids, finished=finished
        )

    def _emit(self, delta: Any) -> None:
        if delta.reasoning:
            self.thinking = True
            self._sink.reasoning(delta.reasoning)
        if delta.content:
            self.thinking = False
            self._answer.feed(delta.content)
        for call in delta.tool_calls or ():
            if call.function and call.function.name and call.index != self._call_index:
                self._end_call()
                self._call_index = call.index
                self._sink.begin_call(call.function.name, call.id)
            if call.function and call.function.arguments:
                self._arguments.append(call.function.arguments)
                self._sink.arguments(call.function.arguments)
