"""What is particular to Chat: its prompt, and the order of its thoughts, texts and calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.v1.conversation_pb2 import TokenReuse
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.events import CallStart, Event, Reasoning, Text
from tokenwire_server.chat.job import Adapter
from tokenwire_server.formats.stages import Phase, Start
from tokenwire_server.intake.limits import check_range
from tokenwire_server.output.reply import Delta
from tokenwire_server.output.thinking_budget import ThoughtEnding
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.reply_parts import ReplyPart
from tokenwire_server.service.requests import constraints
from tokenwire_server.service.requests.conversation import (
    ignored_hints,
    prompt_to_answer,
    read_conversation,
)
from tokenwire_server.service.requests.output import joined, new_chat_id, start_from_prompt

_BUDGET: Final = "thinking_token_budget"
_PLACES_IN_A_CHUNK: dict[type, int] = {Reasoning: 1, Text: 2, CallStart: 3}


class ChatPlan(Plan):
    request: ChatRequest

    def __init__(self, model: ServedModel, request: ChatRequest, adapter: Adapter | None) -> None:
        super().__init__(model, Capability.CHAT, request, adapter)
        self.choice_count = self.n
        self.needs_grammar = constraints.needs_grammar(request)
        self.token_reuse: TokenReuse | None = None
        self._budget = -1
        if request.HasField(_BUDGET):
            check_range(request.thinking_token_budget, _BUDGET, -1, (1 << 31) - 1)
            self._budget = request.thinking_token_budget

    @property
    def ignored(self) -> list[str]:
        """The request's fields that have no effect on this model."""
        has_idle_budget = self._budget >= 0 and not self.model.format.syntax.thought
        return (
            ignored_hints(self.model, self.request.template_options) + [_BUDGET] * has_idle_budget
        )

    def prepare(self) -> None:
        model, request, sampling = self.model, self.request, self.sampling
        self.choices = []
        conversation = read_conversation(model, request)
        takes_packed_ids = self.engine.takes_packed_ids and not model.format.reads_whole_prompt
        prompt, self.token_reuse = prompt_to_answer(model, request, conversation, takes_packed_ids)
        output = sampling.output_options()
        constraints.choose_tools(model, request, conversation.tools, output)
        start_from_prompt(output, conversation, prompt)
        grammar = constraints.chat_grammar(model, request, conversation, output)
        if grammar:
            output.start = output.start._replace(is_enforced=True)
        if self._budget >= 0 and output.format and output.format.syntax.thought:
            after = replace(output, start=Start(Phase.THOUGHT))
            rest = grammar and constraints.chat_grammar(model, request, conversation, after)
            output.thought_ending = ThoughtEnding.of(
                output.format, model.tokenizer, output.start, self._budget, bool(output.tools), rest
            )
        self._add_choices(prompt, "messages", grammar, output)


class ChatEncoder(Encoder[ChatChunk]):
    chunk_class = ChatChunk
    _plan: ChatPlan

    def _parts(self, delta: Delta, has_details: bool) -> list[ReplyPart[ChatChunk]]:
        events, plan = delta.events, self._plan
        if not (events or has_details or (delta.prompt_scores and not self._has_begun)):
            return []
        parts: list[ReplyPart[ChatChunk]]
        if len(events) <= 1:
            parts = [ReplyPart(delta.index, events)]
        else:
            parts = [ReplyPart(delta.index, run) for run in _in_chunk_order(joined(events))]
        if not self._has_begun:
            parts[0].details = ChatChunk(
                id=new_chat_id(),
                model=plan.model_name,
                token_reuse=plan.token_reuse,
                ignored=plan.ignored,
            )
            self._describe_prompt(parts[0], delta.prompt_scores)
        return parts


def _in_chunk_order(events: Sequence[Event]) -> list[list[Event]]:
    """Cuts the events wherever one chunk, whose fields have a fixed order, would rearrange them."""
    runs: list[list[Event]] = [[]]
    reached = 0
    for event in events:
        is_in_new_call = reached == _PLACES_IN_A_CHUNK[CallStart]
        place = _PLACES_IN_A_CHUNK.get(type(event), reached if is_in_new_call else 0)
        if place < reached:
            runs.append([])
        runs[-1].append(event)
        reached = place
    return runs
