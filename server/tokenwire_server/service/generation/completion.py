"""What is particular to Complete: its prompts as texts or ids, and their echo."""

import secrets
from collections.abc import Sequence

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import completion_pb2
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.events import Text
from tokenwire_server.chat.job import Adapter
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids
from tokenwire_server.output.reply import Delta
from tokenwire_server.prompts import overflow
from tokenwire_server.prompts.raw.infilling import infilling_ids
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.reply_parts import ReplyPart, text_of
from tokenwire_server.service.requests import constraints
from tokenwire_server.service.requests.output import joined
from tokenwire_server.service.requests.texts import EncodeOptions, blamed_on
from tokenwire_server.service.requests.truncation import truncated
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.decoding import decode

_NOT_WITH_SUFFIX = ("echo", "add_special_tokens", "parse_special_tokens", "truncate_prompt_tokens")


class CompletionPlan(Plan):
    request: CompletionRequest

    def __init__(
        self, model: ServedModel, request: CompletionRequest, adapter: Adapter | None
    ) -> None:
        may_only_score = request.echo or request.HasField("prompt_logprobs")
        super().__init__(model, Capability.COMPLETIONS, request, adapter, may_only_score)
        if request.HasField("suffix"):
            model.require(Capability.FILL_IN_THE_MIDDLE, "suffix")
            given = {field.name for field, _ in request.ListFields()}
            for name in filter(given.__contains__, _NOT_WITH_SUFFIX):
                raise InvalidRequestError("cannot be set together with suffix", field=name)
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
            whole = self._prompt_ids(prompt, field)
            ids = self._truncated(whole, is_text=not prompt.token_ids)
            self._add_choices(Prompt(ids), field, grammar, output)
            echo = prompt.text if request.echo else ""
            if request.echo and (prompt.token_ids or len(ids) < len(whole)):
                echo = decode(tokenizer.decoder(skip_special=output.skip_special), ids)
            self.echoes.append(echo)

    def _truncated(self, ids: list[int], is_text: bool) -> Sequence[int]:
        """A text keeps what the tokenizer put around it. A caller's own ids are only sliced."""
        tokenizer, limit = self.model.tokenizer, self.sampling.prompt_limit()
        is_wrapped = limit and is_text and EncodeOptions.of(self.request, tokenizer).add_special
        before, after = tokenizer.wrapping if is_wrapped else ([], [])
        return truncated(Prompt(ids), limit, len(before), len(after)).ids

    def _prompt_ids(self, prompt: completion_pb2.Prompt, field: str) -> list[int]:
        request, tokenizer = self.request, self.model.tokenizer
        context_length = self.sampling.context_length
        if request.HasField("suffix"):
            if prompt.token_ids:
                raise InvalidRequestError("must be a text if there is a suffix", field=field)
            with blamed_on(f"{field}.text"):
                for text in (prompt.text, request.suffix):
                    overflow.check_fits(tokenizer, text, context_length)
                return infilling_ids(tokenizer, prompt.text, request.suffix)
        if not prompt.token_ids:
            with blamed_on(f"{field}.text"):
                options = EncodeOptions.of(request, tokenizer)
                overflow.check_fits(tokenizer, prompt.text, context_length)
                parts = slicing.encode(tokenizer, prompt.text, **options._asdict())
                return slicing.joined(ids for ids, _ in parts)
        if prompt.text:
            raise InvalidRequestError("must have text or token_ids, not both", field=field)
        with blamed_on(field):
            overflow.check_count(len(prompt.token_ids), context_length)
        check_count(prompt.token_ids, f"{field}.token_ids", LIMITS.max_values)
        ids = list(prompt.token_ids)
        check_ids(ids, f"{field}.token_ids", self.engine.vocab_size)
        return ids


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
