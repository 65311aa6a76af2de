"""DetokenizeChat: the caller's ids go through the same reader as an engine's."""

from collections.abc import Iterator

from tokenwire.v1.chat_pb2 import ChatResponse
from tokenwire.v1.generation_pb2 import Usage
from tokenwire.v1.tokenizer_pb2 import DetokenizeChatRequest
from tokenwire.wire.fold import ChatFold
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Sampling, Step
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids
from tokenwire_server.intake.memory.costs import DECODED_BYTE
from tokenwire_server.output.choice import Choice, OutputOptions
from tokenwire_server.output.reply import Delta
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.reply_parts import ReplyPart, chat_chunk
from tokenwire_server.service.requests.conversation import ignored_hints, read_conversation, render
from tokenwire_server.service.requests.output import (
    FINISH_REASONS,
    joined,
    new_chat_id,
    start_from_prompt,
)
from tokenwire_server.work import charge

_STEP = 256  # Ids that are read between two charges to the memory budget.


def detokenize_chat(model: ServedModel, request: DetokenizeChatRequest) -> ChatResponse:
    model.require(Capability.TOKENIZE_CHAT)
    check_count(request.token_ids, "token_ids", LIMITS.max_values, required=True)
    ids = request.token_ids[:]
    check_ids(ids, "token_ids", model.id_limit)
    conversation = read_conversation(model, request)
    prompt, reuse = render(model, conversation, RenderContext(request.cache_salt))
    if conversation.tools:
        model.require(Capability.AUTO_TOOL_CHOICE, "tools")
    output = OutputOptions(
        skip_special=model.defaults.skip_special_tokens,
        format=model.format,
        tools=conversation.tools,
    )
    start_from_prompt(output, conversation, prompt)
    choice = Choice(0, Job(prompt, Sampling(max_tokens=len(ids))), output, model.tokenizer)
    fold = ChatFold()
    for delta in _deltas(choice, ids, model.eos_ids):
        chunk = chat_chunk(ReplyPart(0, joined(delta.events)))
        if delta.finish:
            chunk.finish_reason = FINISH_REASONS[delta.finish]
        charge(chunk.ByteSize() * 2 * DECODED_BYTE)
        fold.add(chunk)
    response = fold.result()
    usage = Usage(
        prompt_tokens=len(prompt.ids),
        completion_tokens=len(ids),
        total_tokens=len(prompt.ids) + len(ids),
        reasoning_tokens=choice.reasoning_tokens,
    )
    response.MergeFrom(
        ChatResponse(id=new_chat_id(), model=model.facts.name, usage=usage, token_reuse=reuse)
    )
    response.ignored.extend(ignored_hints(model, request.template_options))
    if request.return_token_ids:
        response.prompt_token_ids.extend(prompt.ids)
        response.choices[0].message.token_ids.extend(ids)
    return response


def _deltas(choice: Choice, ids: list[int], eos_ids: frozenset[int]) -> Iterator[Delta]:
    """Only the last id may end the reply. If an earlier one did, the rest would be dropped."""
    *body, last = ids
    for start in range(0, len(body), _STEP):
        yield choice.feed(Step(body[start : start + _STEP]))
    choice.job.sampling.stop_ids = eos_ids
    yield choice.feed(Step([last]))
