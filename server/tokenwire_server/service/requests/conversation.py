"""Checks a request's messages and tools, and renders them, for every RPC that takes a chat."""

from collections.abc import Sequence

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import conversation_pb2 as pb
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import (
    EFFORTS,
    Call,
    Conversation,
    Function,
    Message,
    Part,
    TextPart,
)
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake import json_text, limits
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.images import ConversationRequest, ImagePart, read_image
from tokenwire_server.service.requests.truncation import length_to_fit, prompt_limit, truncated_chat

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EFFORT_FIELD = "template_options.reasoning_effort"
_WORTH_CACHING = 24  # In a request with fewer messages, there is too little time to save.
_ONLY_FOR = {
    "tool_calls": "assistant",
    "reasoning": "assistant",
    "token_ids": "assistant",
    "stop_string": "assistant",
    "stop_token_id": "assistant",
    "tool_call_id": "tool",
}


def read_conversation(model: ServedModel, request: ConversationRequest) -> Conversation:
    limits.check_count(request.messages, "messages", LIMITS.max_messages, required=True)
    limits.check_count(request.tools, "tools", LIMITS.max_tools)
    if request.tools:
        model.require(Capability.TOOLS, "tools")
    options = request.template_options
    conversation = Conversation(
        _messages(model, request.messages[:], request.cache_salt),
        [_function(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)],
        add_generation_prompt=not options.continue_final_message,
        continue_final=options.continue_final_message,
        requires_reuse=options.require_token_reuse,
    )
    names: set[str] = set()
    for index, tool in enumerate(conversation.tools):
        if tool.name in names:
            raise InvalidRequestError(
                "repeats an earlier tool's name", field=f"tools[{index}].name"
            )
        names.add(tool.name)
    if options.HasField("add_generation_prompt"):
        conversation.add_generation_prompt = options.add_generation_prompt
    if conversation.continue_final:
        _check_continuation(conversation)
    if options.kwargs:
        conversation.variables = json_text.load_json_object(
            options.kwargs, "template_options.kwargs"
        )
    if options.HasField("reasoning_effort"):
        if options.reasoning_effort not in EFFORTS:
            raise _not_one_of(options.reasoning_effort, EFFORTS, _EFFORT_FIELD)
        conversation.reasoning_effort = options.reasoning_effort
    if model.template_defaults:
        _apply_defaults(model, conversation)
    if ignored_hints(model, options):
        conversation.reasoning_effort = None
    elif conversation.reasoning_effort not in (None, "none"):
        model.require(Capability.REASONING_EFFORT, _EFFORT_FIELD)
    return conversation


def ignored_hints(model: ServedModel, options: pb.TemplateOptions) -> list[str]:
    """An effort of "none" is never refused, so it counts as a hint."""
    effort = options.reasoning_effort
    if not effort or Capability.REASONING_EFFORT not in model.missing:
        return []
    is_ignored = (
        model.format.syntax.thought if effort == "none" else options.reasoning_effort_is_hint
    )
    return [_EFFORT_FIELD] if is_ignored else []


def render(
    model: ServedModel,
    conversation: Conversation,
    context: RenderContext,
    *,
    for_engine: bool = False,
    with_spans: bool = False,
) -> tuple[Prompt, pb.TokenReuse | None]:
    try:
        prompt = model.prompts.build(conversation, context, with_spans)
    except InvalidRequestError as error:
        error.field = error.field or "messages"
        raise
    if prompt.reencoded and conversation.requires_reuse:
        raise InvalidRequestError(
            "cannot be kept, as require_token_reuse demands: the message was edited, it lacks the "
            "stop that ended it, or the chat template rewrites this turn",
            field=f"messages[{prompt.reencoded[0]}].token_ids",
        )
    if prompt.unplaced:
        assert model.images
        prompt = model.images.place(prompt, model.context_length if for_engine else None)
    if not prompt.kept and not prompt.reencoded:
        return prompt, None
    return prompt, pb.TokenReuse(kept=prompt.kept, reencoded=prompt.reencoded)


def prompt_to_answer(
    model: ServedModel, request: ChatRequest, conversation: Conversation, takes_packed_ids: bool
) -> tuple[Prompt, pb.TokenReuse | None]:
    """The prompt that an engine gets for a chat, cut as the request asks."""
    length = model.context_length
    context = RenderContext(request.cache_salt, length_to_fit(request, length), takes_packed_ids)
    prompt, reuse = render(model, conversation, context, for_engine=True)
    prompt = truncated_chat(prompt, prompt_limit(request, length), conversation, model.tokenizer)
    if reuse is not None:
        reuse.kept[:] = prompt.kept
    return prompt, reuse


def _apply_defaults(model: ServedModel, conversation: Conversation) -> None:
    """Whatever the request says wins, also if it says so through `reasoning_effort`."""
    defaults = dict(model.template_defaults)
    given = {
        name: value
        for name, value in conversation.variables.items()
        if value is not None or name not in defaults
    }
    if conversation.reasoning_effort is not None:
        assert model.renderer
        defaults = {k: v for k, v in defaults.items() if k not in model.renderer.effort_variables}
    elif defaults.get("reasoning_effort") in EFFORTS:  # Renderers without variables read it too.
        conversation.reasoning_effort = defaults.pop("reasoning_effort")
    conversation.variables = defaults | given


def _messages(model: ServedModel, messages: list[pb.Message], cache_salt: str) -> list[Message]:
    def read(message: pb.Message, index: int) -> Message:
        return _message(model, message, index, cache_salt)

    # The cache's references are weak, so it only costs time unless the renderer keeps messages.
    if model.renderer and model.renderer.keeps_messages and len(messages) >= _WORTH_CACHING:
        return model.known_messages.read(messages, cache_salt, read)
    return [read(message, index) for index, message in enumerate(messages)]


def _message(model: ServedModel, message: pb.Message, index: int, cache_salt: str) -> Message:
    # Listing the fields that are set is much quicker than asking the message for each field.
    given = {field.name: value for field, value in message.ListFields()}
    path, role = f"messages[{index}]", given.get("role", "")
    if role not in _ROLES:
        raise _not_one_of(role, _ROLES, f"{path}.role")
    for key in given:
        if key in _ONLY_FOR and _ONLY_FOR[key] != role and given[key]:
            problem = f"is only for {_ONLY_FOR[key]} messages"
            raise InvalidRequestError(problem, field=f"{path}.{key}")
    if (weight := given.get("weight", 1)) not in (0, 1):
        raise InvalidRequestError(f"must be 0 or 1, not {weight}", field=f"{path}.weight")
    if token_ids := given.get("token_ids", ()):
        limits.check_count(token_ids, f"{path}.token_ids", LIMITS.max_values)
        limits.check_ids(token_ids, f"{path}.token_ids", model.id_limit)
    content = given.get("content", "")
    if "parts" in given:
        content = _parts(model, message, index, cache_salt)
    elif "content" not in given and role != "assistant":
        raise InvalidRequestError("is required", field=f"{path}.content")
    name, reasoning = given.get("name") or None, given.get("reasoning") or None
    calls = _calls(given["tool_calls"], index) if "tool_calls" in given else ()
    call_id = given.get("tool_call_id", "") if role == "tool" else None
    stop = given.get("stop_string", given.get("stop_token_id"))
    return Message(role, content, name, calls, call_id, reasoning, token_ids[:], stop, bool(weight))


def _parts(model: ServedModel, message: pb.Message, index: int, cache_salt: str) -> list[Part]:
    path = f"messages[{index}].parts"
    if message.content:
        raise InvalidRequestError("cannot be set together with content", field=path)
    limits.check_count(message.parts, path, LIMITS.max_messages)
    return [
        TextPart(part.text)
        if part.HasField("text")
        else read_image(model, message.role, ImagePart(part, index, position), cache_salt)
        for position, part in enumerate(message.parts)
    ]


def _calls(calls: Sequence[pb.ToolCall], index: int) -> list[Call]:
    path = f"messages[{index}].tool_calls"
    limits.check_count(calls, path, LIMITS.max_tools)
    return [_call(call, f"{path}[{position}]") for position, call in enumerate(calls[:])]


def _call(call: pb.ToolCall, path: str) -> Call:
    if not call.name:
        raise InvalidRequestError("is required", field=f"{path}.name")
    try:
        arguments = json_text.load_json(call.arguments, f"{path}.arguments")
    except json_text.MalformedJsonError:
        arguments = None
    if isinstance(arguments, dict):
        return Call(call.id, call.name, arguments, call.arguments)
    # The model wrote this call. Refusing it would block every later turn of the conversation.
    return Call.unparsed(call.id, call.name, call.arguments)


def _function(tool: pb.Tool, path: str) -> Function:
    if not tool.name:
        raise InvalidRequestError("is required", field=f"{path}.name")
    return Function(
        tool.name,
        tool.description if tool.HasField("description") else None,
        json_text.load_json_object(tool.parameters, f"{path}.parameters")
        if tool.parameters
        else None,
        tool.strict if tool.HasField("strict") else None,
    )


def _check_continuation(conversation: Conversation) -> None:
    field = "template_options.continue_final_message"
    if conversation.add_generation_prompt:
        raise InvalidRequestError("cannot be true together with add_generation_prompt", field=field)
    if (last := conversation.messages[-1]).role != "assistant" or last.calls:
        problem = "needs the last message to be an assistant's, without tool calls"
        raise InvalidRequestError(problem, field=field)


def _not_one_of(value: str, allowed: tuple[str, ...], field: str) -> InvalidRequestError:
    problem = f"must be one of {', '.join(allowed)}, not {value[:40]!r}"
    return InvalidRequestError(problem, field=field)
