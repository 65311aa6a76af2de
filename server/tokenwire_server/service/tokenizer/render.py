"""RenderChat and RenderCompletion: the prompts of a request to generate, made by the same code."""

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.tokenizer_pb2 import RenderResponse
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake.limits import LIMITS, check_count
from tokenwire_server.intake.memory import costs
from tokenwire_server.prompts import overflow
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.conversation import prompt_to_answer, read_conversation
from tokenwire_server.service.requests.raw_prompts import RawPrompts
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.work import charge


def render_chat(model: ServedModel, request: ChatRequest) -> RenderResponse:
    model.require(Capability.TOKENIZE_CHAT)
    conversation = read_conversation(model, request)
    prompt, reuse = prompt_to_answer(model, request, conversation, takes_packed_ids=False)
    with blamed_on("messages"):  # A prompt that is far too long may have been made only in part.
        overflow.check_count(len(prompt.ids), model.context_length)
    _add(response := RenderResponse(token_reuse=reuse), prompt)
    return response


def render_completion(model: ServedModel, request: CompletionRequest) -> RenderResponse:
    check_count(request.prompts, "prompts", LIMITS.max_choices, required=True)
    response, prompts = RenderResponse(), RawPrompts(model, request)
    for index, given in enumerate(request.prompts):
        _add(response, prompts.make(given, f"prompts[{index}]")[0])
    return response


def _add(response: RenderResponse, prompt: Prompt) -> None:
    charge(len(prompt.ids) * costs.ID_IN_A_REPLY)
    rendered = response.prompts.add(token_ids=prompt.ids)
    for span in prompt.spans:
        rendered.images.add(
            key=span.image.key,
            offset=span.replaced.start,
            length=len(span.replaced),
            message_index=span.image.message_index,
            part_index=span.image.part_index,
        )
