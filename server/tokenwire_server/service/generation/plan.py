"""A request, checked and rendered: the choices to generate, and their output as chunks."""

import secrets
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import completion_pb2
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionRequest
from tokenwire.v1.generation_pb2 import TokenLogprob, Usage
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.events import Arguments, Reasoning, Text
from tokenwire_server.chat.job import Adapter, Score
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.engines.base import Generator
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids, check_range
from tokenwire_server.output.choice import Choice
from tokenwire_server.output.reply import Delta
from tokenwire_server.prompts import overflow
from tokenwire_server.prompts.raw.infilling import infilling_ids
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.service.generation.chunks import (
    FINISH_REASONS,
    as_one_piece,
    chat_chunk,
    in_chunk_order,
    new_chat_id,
    start_from_prompt,
    text_of,
)
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests import constraints
from tokenwire_server.service.requests.conversation import ignored_hints, read_conversation, render
from tokenwire_server.service.requests.sampling import SamplingOptions
from tokenwire_server.service.requests.texts import EncodeOptions, blamed_on
from tokenwire_server.service.tasks import GenerateTask
from tokenwire_server.tokenizers import slicing
from tokenwire_server.tokenizers.decoding import decode
from tokenwire_server.work import stop_if_abandoned

Chunk = TypeVar("Chunk", ChatChunk, CompletionChunk)


class Plan(Generic[Chunk]):
    """Construction does only cheap checks. `prepare` does the rest, and may run in a thread."""

    size: int
    """How many choices there will be."""
    needs_grammar: bool
    reports_usage: bool
    """Whether every chunk is to carry the usage so far."""

    def __init__(
        self,
        model: ServedModel,
        engine: Generator,
        sampling: SamplingOptions,
        return_token_ids: bool,
    ) -> None:
        self.model, self.engine = model, engine
        self.adapter: Adapter | None = None
        """Set before `prepare`."""
        self.choices: list[Choice] = []
        self.earlier: list[Chunk] = []
        """Chunks to send before the one that `chunk` last returned."""
        self.unscored: list[tuple[Chunk, Sequence[Score]]] = []
        """Chunks that need `score_prompt` before they are sent."""
        self._sampling = sampling
        self.n: int = sampling.params.n
        self.stream_interval = sampling.stream_interval
        self.context_length = sampling.context_length
        self._return_token_ids = return_token_ids

    def prepare(self) -> None:
        raise NotImplementedError

    def chunk(self, delta: Delta) -> Chunk | None:
        """None if the delta has nothing for the caller."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else self.model.facts.name

    def usage(self) -> Usage:
        firsts = self.choices[:: self._sampling.params.n]
        prompt = sum(len(choice.job.prompt.ids) for choice in firsts)
        completion = sum(choice.generated for choice in self.choices)
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def score_prompt(self, chunk: Chunk, scores: Sequence[Score]) -> None:
        """A long prompt has millions of scores, so this runs in a thread."""
        for score in scores:
            stop_if_abandoned()
            chunk.prompt_logprobs.append(self._scored(score))

    def _add_details(self, chunk: Chunk, delta: Delta) -> None:
        if self._return_token_ids:
            chunk.token_ids.extend(delta.token_ids)
        if delta.scores:
            chunk.logprobs.extend(map(self._scored, delta.scores))
        if delta.finish:
            chunk.finish_reason = FINISH_REASONS[delta.finish]
            if isinstance(delta.stop, str):
                chunk.stop_string = delta.stop
            elif delta.stop is not None:
                chunk.stop_token_id = delta.stop

    def _add_prompt_scores(self, chunk: Chunk, scores: Sequence[Score]) -> None:
        job = self.choices[chunk.index].job
        if job.sampling.prompt_logprobs is not None:
            chunk.prompt_logprobs.append(self._token(job.prompt.ids[0]))
            self.unscored.append((chunk, scores))

    def _scored(self, score: Score) -> TokenLogprob:
        top = [self._token(token_id, logprob=logprob) for token_id, logprob in score.top]
        return self._token(score.token_id, logprob=score.logprob, top=top)

    def _token(self, token_id: int, **more: Any) -> TokenLogprob:
        piece = self.model.tokenizer.pieces[token_id]
        return TokenLogprob(
            token_id=token_id, piece=piece, text=piece.decode(errors="replace"), **more
        )


class ChatPlan(Plan[ChatChunk]):
    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        engine = model.task_offering(Capability.CHAT, GenerateTask).engine
        super().__init__(
            model, engine, SamplingOptions(model, engine, request), request.return_token_ids
        )
        self._request = request
        self._opening: ChatChunk | None = None
        check_range(request.prompt_logprobs, "prompt_logprobs", 0, engine.max_logprobs)
        self.reports_usage = request.return_running_usage
        self.size = self._sampling.params.n
        self.needs_grammar = constraints.needs_grammar(request)

    def prepare(self) -> None:
        model, request = self.model, self._request
        conversation = read_conversation(model, request)
        takes_packed_ids = self.engine.takes_packed_ids and not model.format.reads_whole_prompt
        context = RenderContext(request.cache_salt, self.context_length, takes_packed_ids)
        prompt, reuse = render(model, conversation, context, for_engine=True)
        output = self._sampling.output_options()
        constraints.choose_tools(model, request, conversation.tools, output)
        start_from_prompt(output, conversation, prompt)
        grammar = constraints.chat_grammar(model, request, conversation, output)
        if grammar:
            output.start = output.start._replace(is_enforced=True)
        prompt = self._sampling.truncated(prompt)
        jobs = self._sampling.jobs(
            prompt, "messages", grammar, _prompt_logprobs(request), self.adapter
        )
        self.choices = [
            Choice(index, job, output, model.tokenizer) for index, job in enumerate(jobs)
        ]
        self._opening = ChatChunk(
            id=new_chat_id(),
            model=self.name,
            prompt_token_ids=prompt.ids if request.return_token_ids else None,
            token_reuse=reuse,
            ignored=ignored_hints(model, request.template_options),
        )

    def chunk(self, delta: Delta) -> ChatChunk | None:
        events = delta.events
        piece = as_one_piece(events) if events else None
        if type(piece) is Text:
            chunk = ChatChunk(index=delta.index, text=piece.text)
        elif type(piece) is Reasoning:
            chunk = ChatChunk(index=delta.index, reasoning=piece.text)
        elif type(piece) is Arguments:
            chunk = ChatChunk(index=delta.index)
            chunk.tool_calls.add(index=piece.index, arguments=piece.text)
        else:
            *self.earlier, chunk = (chat_chunk(delta.index, own) for own in in_chunk_order(events))
        if self._return_token_ids or delta.scores or delta.finish:
            self._add_details(chunk, delta)
        elif not events and not (delta.prompt_scores and self._opening is not None):
            return None
        if self._opening is not None:
            first = self.earlier[0] if self.earlier else chunk
            first.MergeFrom(self._opening)
            self._add_prompt_scores(first, delta.prompt_scores)
            self._opening = None
        return chunk


class CompletionPlan(Plan[CompletionChunk]):
    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
        engine = model.task_offering(Capability.COMPLETIONS, GenerateTask).engine
        may_only_score = request.echo or request.HasField("prompt_logprobs")
        super().__init__(
            model,
            engine,
            SamplingOptions(model, engine, request, may_only_score),
            request.return_token_ids,
        )
        self._request = request
        self.reports_usage = request.return_running_usage
        if request.HasField("suffix"):
            model.require(Capability.FILL_IN_THE_MIDDLE, "suffix")
            for name in (
                "echo",
                "add_special_tokens",
                "parse_special_tokens",
                "truncate_prompt_tokens",
            ):
                if name in {field.name for field, _ in request.ListFields()}:
                    raise InvalidRequestError("cannot be set together with suffix", field=name)
        self._vocab_size = engine.vocab_size
        self._echoes: dict[int, str] = {}  # The text to put first, until a choice has sent it.
        self._id = f"cmpl-{secrets.token_hex(12)}"
        check_count(
            request.prompts, "prompts", LIMITS.max_choices // self._sampling.params.n, required=True
        )
        check_range(request.prompt_logprobs, "prompt_logprobs", 0, engine.max_logprobs)
        self.size = len(request.prompts) * self._sampling.params.n
        self.needs_grammar = constraints.has_format(request.output_format)

    def prepare(self) -> None:
        request, tokenizer = self._request, self.model.tokenizer
        grammar = constraints.completion_grammar(self.model, request.output_format)
        output = self._sampling.output_options()
        output.continues_text = True
        for position, prompt in enumerate(request.prompts):
            field = f"prompts[{position}]"
            whole = self._prompt_ids(prompt, field)
            ids = self._sampling.truncated(Prompt(whole)).ids
            jobs = self._sampling.jobs(
                Prompt(ids), field, grammar, _prompt_logprobs(request), self.adapter
            )
            echo = prompt.text if request.echo else ""
            if request.echo and (prompt.token_ids or len(ids) < len(whole)):
                echo = decode(tokenizer.decoder(skip_special=output.skip_special), ids)
            for job in jobs:
                self._echoes[len(self.choices)] = echo
                self.choices.append(Choice(len(self.choices), job, output, tokenizer))

    def chunk(self, delta: Delta) -> CompletionChunk | None:
        chunk = CompletionChunk(index=delta.index, text=text_of(delta.events))
        is_first = delta.index in self._echoes
        if is_first:
            self._open(chunk, delta.prompt_scores)
        if self._return_token_ids or delta.scores or delta.finish:
            self._add_details(chunk, delta)
        elif not (delta.events or is_first):
            return None
        return chunk

    def _open(self, chunk: CompletionChunk, prompt_scores: Sequence[Score]) -> None:
        if len(self._echoes) == self.size:
            chunk.id, chunk.model = self._id, self.name
        chunk.text = self._echoes.pop(chunk.index) + chunk.text
        job = self.choices[chunk.index].job
        if self._return_token_ids:
            chunk.prompt_token_ids.extend(job.prompt.ids)
        self._add_prompt_scores(chunk, prompt_scores)

    def _prompt_ids(self, prompt: completion_pb2.Prompt, field: str) -> list[int]:
        if self._request.HasField("suffix"):
            if prompt.token_ids:
                raise InvalidRequestError("must be a text if there is a suffix", field=field)
            with blamed_on(f"{field}.text"):
                for text in (prompt.text, self._request.suffix):
                    overflow.check_fits(self.model.tokenizer, text, self.context_length)
                return infilling_ids(self.model.tokenizer, prompt.text, self._request.suffix)
        if not prompt.token_ids:
            with blamed_on(f"{field}.text"):
                options = EncodeOptions.of(self._request, self.model.tokenizer)
                overflow.check_fits(self.model.tokenizer, prompt.text, self.context_length)
                parts = slicing.encode(self.model.tokenizer, prompt.text, **options._asdict())
                return slicing.joined(ids for ids, _ in parts)
        if prompt.text:
            raise InvalidRequestError("must have text or token_ids, not both", field=field)
        with blamed_on(field):
            overflow.check_count(len(prompt.token_ids), self.context_length)
        check_count(prompt.token_ids, f"{field}.token_ids", LIMITS.max_values)
        ids = list(prompt.token_ids)
        check_ids(ids, f"{field}.token_ids", self._vocab_size)
        return ids


def _prompt_logprobs(request: ChatRequest | CompletionRequest) -> int | None:
    return request.prompt_logprobs if request.HasField("prompt_logprobs") else None
