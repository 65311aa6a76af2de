"""Turns an output format and a tool choice into one checked grammar."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest, ToolChoice
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Function
from tokenwire_server.formats import schemas
from tokenwire_server.formats.grammars.builder import Grammar
from tokenwire_server.formats.grammars.turn import TurnGrammar
from tokenwire_server.formats.stages import Phase
from tokenwire_server.intake.json_text import load_json_object
from tokenwire_server.output.choice import OutputOptions
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.grammar_checks import begins, check_grammar


def has_format(shape: OutputFormat) -> bool:
    kind = shape.WhichOneof("kind")
    return kind is not None and (kind != "json_object" or shape.json_object)


def needs_grammar(request: ChatRequest) -> bool:
    return _is_constrained(request) and (
        _is_forced(request.tool_choice)
        or has_format(request.output_format)
        or any(tool.strict for tool in request.tools)
        or bool(request.tool_choice.allowed_names)
    )


def completion_grammar(model: ServedModel, shape: OutputFormat) -> str | None:
    if not has_format(shape):
        return None
    grammar = Grammar(model.format.markers)
    return grammar.build(f"{_answer(model, grammar, shape)} {_ending(model, grammar)}")


def choose_tools(
    model: ServedModel, request: ChatRequest, tools: Sequence[Function], output: OutputOptions
) -> None:
    """Sets in `output` which calls are read, and in what format. The grammar follows it."""
    output.format = model.format
    if not _is_constrained(request):
        return
    choice = request.tool_choice
    if choice.mode not in ToolChoice.Mode.values():
        raise UnsupportedError(f"{choice.mode} is not a known mode", field="tool_choice.mode")
    output.named_call = choice.WhichOneof("kind") == "name"
    output.several_calls = not output.named_call and (
        request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    )
    if _is_forced(choice):
        output.format, output.tools = model.format.with_grammar, _chosen(choice, tools)
    elif tools and choice.mode != ToolChoice.MODE_NONE:
        model.require(Capability.AUTO_TOOL_CHOICE, "tools")
        output.tools = _allowed(choice, tools)


def chat_grammar(
    model: ServedModel, request: ChatRequest, conversation: Conversation, output: OutputOptions
) -> str | None:
    if not _is_constrained(request):
        return None
    is_forced, tools = _is_forced(request.tool_choice), output.tools
    if has_format(request.output_format):
        _check_format(model, request.output_format)
    elif not is_forced and not (tools and needs_grammar(request)):
        return None
    if tools:
        model.require(Capability.STRUCTURED_OUTPUT, "tool_choice" if is_forced else "tools")
    _check_prefill(model, request, conversation, output)
    if is_forced:
        with suppress(InvalidRequestError):
            return _turn(model, request, output, tools)
        tools = [tool if tool.strict else _enforceable(model, output, tool) for tool in tools]
    else:
        tools = [tool if tool.strict else _with_any_arguments(tool) for tool in tools]
    return _turn(model, request, output, tools)


def _turn(
    model: ServedModel, request: ChatRequest, output: OutputOptions, tools: Sequence[Function]
) -> str:
    assert output.format
    if tools and not output.format.syntax.calls:
        raise UnsupportedError("a parser borrowed from vLLM has no grammar", field="tools")
    grammar = Grammar(output.format.markers)
    turn = TurnGrammar(grammar, output.format.syntax, output.start.phase)
    if _is_forced(request.tool_choice):
        body = turn.calls(tools, output.several_calls)
    elif has_format(request.output_format):
        body = turn.answer(_expression(grammar, request.output_format))
        if tools:
            body = grammar.one_of([body, turn.calls(tools, output.several_calls)])
    else:
        body = turn.text_or_calls(tools, output.several_calls)
    text = grammar.build(f"{turn.thought()} {body} {_ending(model, grammar)}")
    check_grammar(model, text, "tools" if tools else "output_format")
    return text


def _ending(model: ServedModel, grammar: Grammar) -> str:
    """vLLM lets only the tokenizer's own EOS end a grammar, and many models end with another id."""
    others = sorted(model.eos_ids - {model.tokenizer.eos_token_id})
    return f"({' | '.join(map(grammar.token, others))})?" if others else ""


def _enforceable(model: ServedModel, output: OutputOptions, tool: Function) -> Function:
    """A tool that is not strict is never refused: its schema is loosened as far as needed."""
    assert output.format
    for candidate in (tool, replace(tool, parameters=schemas.types_only(tool.parameters or {}))):
        grammar = Grammar(output.format.markers)
        with suppress(InvalidRequestError):
            calls = TurnGrammar(grammar, output.format.syntax, Phase.THOUGHT).calls(
                [candidate], False
            )
            check_grammar(model, grammar.build(calls), "tools")
            return candidate
    return _with_any_arguments(tool)


def _with_any_arguments(tool: Function) -> Function:
    return replace(tool, parameters={"type": "object"})


def _check_prefill(
    model: ServedModel, request: ChatRequest, conversation: Conversation, output: OutputOptions
) -> None:
    """An engine starts every grammar from its beginning, so none can go on from a text."""
    if not conversation.continue_final or output.start.phase in (Phase.THINKING, Phase.THOUGHT):
        return
    assert output.format
    begun = "a tool call" if output.start.phase is Phase.CALLING else ""
    if has_format(request.output_format) and not _is_forced(request.tool_choice):
        continued = "".join(conversation.messages[-1].texts)
        read = output.format.read_spelled(continued, (), Phase.UNDECIDED)
        grammar = Grammar(output.format.markers)
        text = grammar.build(_expression(grammar, request.output_format))
        if begins(model, text, "".join(read.texts).strip()):
            begun = "what output_format describes"
    if begun:
        raise UnsupportedError(
            f"the last message has begun {begun}, and a grammar cannot start in the middle; "
            "leave out that beginning, or the constraint",
            field="template_options.continue_final_message",
        )


def _is_constrained(request: ChatRequest) -> bool:
    """Whether the request has any field that could call for a grammar or a tool parser."""
    return bool(
        request.tools or request.HasField("tool_choice") or request.HasField("output_format")
    )


def _is_forced(choice: ToolChoice) -> bool:
    return choice.HasField("name") or choice.mode == ToolChoice.MODE_REQUIRED


def _allowed(choice: ToolChoice, tools: Sequence[Function]) -> Sequence[Function]:
    allowed = set(choice.allowed_names)
    for name in sorted(allowed - {tool.name for tool in tools}):
        raise InvalidRequestError(f"{name[:80]!r} is not among the tools", field="tool_choice")
    return [tool for tool in tools if tool.name in allowed] if allowed else tools


def _chosen(choice: ToolChoice, tools: Sequence[Function]) -> Sequence[Function]:
    if not tools:
        raise InvalidRequestError(
            "demands a call, but the request has no tools", field="tool_choice"
        )
    if choice.WhichOneof("kind") != "name":
        return _allowed(choice, tools)
    if choice.allowed_names:
        raise InvalidRequestError("cannot be set with a name", field="tool_choice.allowed_names")
    if named := [tool for tool in tools if tool.name == choice.name]:
        return named
    raise InvalidRequestError(f"{choice.name[:80]!r} is not among the tools", field="tool_choice")


def _answer(model: ServedModel, grammar: Grammar, shape: OutputFormat) -> str:
    _check_format(model, shape)
    return _expression(grammar, shape)


def _check_format(model: ServedModel, shape: OutputFormat) -> None:
    """Checks the format on its own, so that an error names the right field."""
    model.require(Capability.STRUCTURED_OUTPUT, _field(shape))
    alone = Grammar(model.format.markers)
    check_grammar(model, alone.build(_expression(alone, shape)), _field(shape))


def _field(shape: OutputFormat) -> str:
    return f"output_format.{shape.WhichOneof('kind')}"


def _expression(grammar: Grammar, shape: OutputFormat) -> str:
    field = _field(shape)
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
