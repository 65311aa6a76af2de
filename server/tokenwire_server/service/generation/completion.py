"""What is particular to Complete: its prompts as texts or ids, and their echo."""

import secrets

from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.events import Text
from tokenwire_server.chat.job import Adapter
from tokenwire_server.intake.limits import LIMITS, check_count
from tokenwire_server.output.reply import Delta
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.reply_parts import ReplyPart, text_of
from tokenwire_server.service.requests import constraints
from tokenwire_server.service.requests.output import joined
from tokenwire_server.service.requests.raw_prompts import RawPrompts
from tokenwire_server.tokenizers.decoding import decode


class CompletionPlan(Plan):
    request: CompletionRequest

    def __init__(
        self, model: ServedModel, request: CompletionRequest, adapter: Adapter | None
    ) -> None:
        may_only_score = request.echo or request.HasField("prompt_logprobs")
        super().__init__(model, Capability.COMPLETIONS, request, adapter, may_only_score)
        self._prompts = RawPrompts(model, request)
        check_count(request.prompts, "prompts", LIMITS.max_choices // self.n, required=True)
        self.choice_count = len(request.prompts) * self.n
        self.needs_grammar = constraints.has_format(request.output_format)
        self.echoes: list[str] = []
        """For each prompt, the text that its choices start with."""

    def prepare(self) -> None:
        request, tokenizer = self.request, self.model.tokenizer
        self.choices, self.echoes = [], []
        grammar = constraints.completion_grammar(self.model, request.output_format)
        output = self.sampling.output_options()
        output.continues_text = True
        for position, prompt in enumerate(request.prompts):
            field = f"prompts[{position}]"
            made, was_cut = self._prompts.make(prompt, field)
            self._add_choices(made, field, grammar, output)
            echo = prompt.text if request.echo else ""
            if request.echo and (prompt.token_ids or was_cut):
                echo = decode(tokenizer.decoder(skip_special=output.skip_special), made.ids)
            self.echoes.append(echo)


class CompletionEncoder(Encoder[CompletionChunk]):
    chunk_class = CompletionChunk
    _plan: CompletionPlan

    def __init__(self, plan: CompletionPlan, repeats_usage: bool) -> None:
        super().__init__(plan, repeats_usage)
        self._begun_choices: set[int] = set()

    def _parts(self, delta: Delta, has_details: bool) -> list[ReplyPart[CompletionChunk]]:
        index, events, plan = delta.index, delta.events, self._plan
        if index in self._begun_choices:
            return [ReplyPart(index, joined(events))] if events or has_details else []
        self._begun_choices.add(index)
        text = plan.echoes[index // plan.n] + text_of(events)
        part: ReplyPart[CompletionChunk] = ReplyPart(index, [Text(text)] if text else [])
        if not self._has_begun:
            chunk_id = f"cmpl-{secrets.token_hex(12)}"
            part.details = CompletionChunk(id=chunk_id, model=plan.model_name)
        self._describe_prompt(part, delta.prompt_scores)
        return [part]
