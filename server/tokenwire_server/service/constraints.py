"""Turns an output format and a tool choice into one checked grammar."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest, ToolChoice
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.json_calls import JsonArrayFormat
from tokenwire_server.output.choice import OutputOptions
from tokenwire_server.service.limits import load_json_object
from tokenwire_server.service.model import ServedModel

_MAX_GRAMMAR_LENGTH = 1 << 20  # vLLM validates each grammar on the event loop, so keep it short.


def has_format(shape: OutputFormat) -> bool:
    kind = shape.WhichOneof("kind")
    return kind is not None and (kind != "json_object" or shape.json_object)


def needs_grammar(request: ChatRequest) -> bool:
    return _is_constrained(request) and (
        _is_forced(request.tool_choice)
        or has_format(request.output_format)
        or any(tool.strict for tool in request.tools)
    )


def completion_grammar(model: ServedModel, shape: OutputFormat) -> str | None:
    if not has_format(shape):
        return None
    grammar = Grammar(model.tokenizer)
    return grammar.build(_answer(model, grammar, shape))


def chat_grammar(
    model: ServedModel, request: ChatRequest, tools: Sequence[Function], output: OutputOptions
) -> str | None:
    """Also sets the tool format in `output`, because the reader must agree with the grammar."""
    if not _is_constrained(request):
        return None
    choice, grammar = request.tool_choice, Grammar(model.tokenizer)
    answer = (
        _answer(model, grammar, request.output_format)
        if has_format(request.output_format)
        else None
    )
    output.named_call = choice.WhichOneof("kind") == "name"
    output.several_calls = not output.named_call and (
        request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    )
    if choice.mode not in ToolChoice.Mode.values():
        raise UnsupportedError(f"{choice.mode} is not a known mode", field="tool_choice.mode")
    if _is_forced(choice):
        answer = _forced_calls(model, grammar, _chosen(choice, tools), output)
    elif tools and choice.mode != ToolChoice.MODE_NONE:
        answer = _optional_calls(model, grammar, tools, output, answer)
    if answer is None:
        return None
    thinking = output.thinking.grammar(grammar, output.phase) if output.thinking else ""
    text = grammar.build(f"{thinking} {answer}")
    _check(model, text, "tools" if output.tool_format else "output_format")
    return text


def _is_constrained(request: ChatRequest) -> bool:
    """Whether the request has any field that could call for a grammar or a tool parser."""
    return bool(
        request.tools or request.HasField("tool_choice") or request.HasField("output_format")
    )


def _is_forced(choice: ToolChoice) -> bool:
    return choice.HasField("name") or choice.mode == ToolChoice.MODE_REQUIRED


def _chosen(choice: ToolChoice, tools: Sequence[Function]) -> Sequence[Function]:
    if not tools:
        raise InvalidRequestError(
            "demands a call, but the request has no tools", field="tool_choice"
        )
    if choice.WhichOneof("kind") != "name":
        return tools
    if named := [tool for tool in tools if tool.name == choice.name]:
        return named
    raise InvalidRequestError(f"{choice.name[:80]!r} is not among the tools", field="tool_choice")


def _forced_calls(
    model: ServedModel, grammar: Grammar, tools: Sequence[Function], output: OutputOptions
) -> str:
    model.require(Capability.STRUCTURED_OUTPUT, "tool_choice")
    own = model.tool_format
    output.tool_format = own if own and own.has_grammar else JsonArrayFormat(model.tokenizer)
    output.tools = tools
    return output.tool_format.calls(grammar, tools, output.several_calls)


def _optional_calls(
    model: ServedModel,
    grammar: Grammar,
    tools: Sequence[Function],
    output: OutputOptions,
    answer: str | None,
) -> str | None:
    model.require(Capability.AUTO_TOOL_CHOICE, "tools")
    assert model.tool_format
    output.tool_format, output.tools = model.tool_format, tools
    if answer is None and not any(tool.strict for tool in tools):
        return None
    model.require(Capability.STRUCTURED_OUTPUT, "tools")
    # The schema of a tool that is not strict may be one that no grammar can express.
    enforced = [
        tool
        if tool.strict or model.tool_format.needs_schemas
        else replace(tool, parameters={"type": "object"})
        for tool in tools
    ]
    if answer is None:
        return model.tool_format.calls_or_text(grammar, enforced, output.several_calls)
    return grammar.one_of(
        [answer, model.tool_format.calls(grammar, enforced, output.several_calls)]
    )


def _answer(model: ServedModel, grammar: Grammar, shape: OutputFormat) -> str:
    """Checks the format on its own first, so that an error names the right field."""
    field = f"output_format.{shape.WhichOneof('kind')}"
    model.require(Capability.STRUCTURED_OUTPUT, field)
    alone = Grammar(model.tokenizer)
    _check(model, alone.build(_expression(alone, shape, field)), field)
    return _expression(grammar, shape, field)


def _expression(grammar: Grammar, shape: OutputFormat, field: str) -> str:
    match shape.WhichOneof("kind"):
        case "json_schema":
            return grammar.json(load_json_object(shape.json_schema, field))
        case "regex":
            return grammar.regex(shape.regex)
        case "choice":
            if not shape.choice.options:
                raise InvalidRequestError("must not be empty", field=field)
            return grammar.one_of(map(grammar.text, shape.choice.options))
        case "grammar":
            try:
                return grammar.lark_or_gbnf(shape.grammar)
            except Exception as error:
                raise InvalidRequestError(f"is not a valid grammar: {error}", field=field) from None
    return grammar.json({"type": "object"})


def _check(model: ServedModel, text: str, field: str) -> None:
    from tokenwire_server.tokenizers.guidance import guidance_tokenizer

    assert model.engine
    if len(text) > _MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(
            f"makes a grammar of {len(text)} characters, and the limit is {_MAX_GRAMMAR_LENGTH}",
            field=field,
            numbers={"value": len(text), "limit": _MAX_GRAMMAR_LENGTH},
        )
    vocabulary = guidance_tokenizer(model.tokenizer, model.engine.vocab_size, model.eos_ids)
    if problem := _compile(text, vocabulary):
        raise InvalidRequestError(f"cannot be enforced: {problem}", field=field)


@lru_cache(maxsize=64)
def _compile(text: str, vocabulary: Any) -> str:
    from llguidance import LLMatcher

    problem = LLMatcher.validate_grammar(text, vocabulary)
    # The rest of llguidance's message quotes our wrapping of the grammar, not the caller's text.
    lines = [
        line.strip() for line in problem.splitlines() if " | " not in line and line.strip(" ^")
    ]
    return " ".join(lines).split("): ", 1)[-1]
