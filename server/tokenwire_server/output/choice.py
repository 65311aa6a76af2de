"""Follows one generated sequence, and decides where and why it ends."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tokenwire.errors import InternalError
from tokenwire_server.chat.conversation import Function
from tokenwire_server.chat.events import Event, Text
from tokenwire_server.chat.job import Job, Score, Step
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.reading.guessed_thought import GuessedThought
from tokenwire_server.formats.stages import Stage, Start, ThinkingStage
from tokenwire_server.output.reply import Delta, Finish, Reply
from tokenwire_server.output.stops import SpecialStops, StopMatcher
from tokenwire_server.output.thinking_budget import ThinkingBudget, ThoughtEnding
from tokenwire_server.tokenizers.base import Tokenizer


@dataclass(slots=True, kw_only=True)
class OutputOptions:
    """How a request's generated ids become text, reasoning and tool calls."""

    skip_special: bool = True
    continues_text: bool = False
    """The output goes on from the prompt's text, so a leading space is real."""
    discard_output: bool = False
    """Only the prompt's scores are wanted, though an engine must generate one token."""
    stops: Sequence[str] = ()
    special_stops: SpecialStops = field(default_factory=SpecialStops)
    requested_stop_ids: Collection[int] = ()
    """The stop ids that the request gave, without the model's end-of-sequence ids."""
    include_stop: bool = False
    format: Format | None = None
    start: Start = Start()  # noqa: RUF009 (it is a tuple)
    tools: Sequence[Function] = ()
    """The tools whose calls are read. Without any, a call is text."""
    several_calls: bool = True
    named_call: bool = False
    """The request named the tool to call, so the finish reason is `stop`, as in OpenAI's API."""
    thought_ending: ThoughtEnding | None = None
    """Set if thoughts have a budget."""


class Choice:
    def __init__(self, index: int, job: Job, options: OutputOptions, tokenizer: Tokenizer) -> None:
        self.index = index
        self.job = job
        self.generated = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.unknown_tokens = 0
        self.next_job: Job | None = None
        """Set when a thought was cut: this job must take the place of the one that runs."""
        self._options = options
        self._sampling = job.sampling
        self._vocab_size = tokenizer.vocab_size
        self._decode = tokenizer.decoder(
            skip_special=options.skip_special,
            context=job.prompt.ids if options.continues_text else (),
        ).push
        format, tools = options.format, options.tools
        stops, longer = options.stops, options.special_stops.longer
        self._reply = reply = Reply(
            StopMatcher(stops, options.include_stop, longer) if stops else None,
            format.new_call_id if format and tools else None,
            options.several_calls,
        )
        self._reader = (
            format.reader(reply, tools, options.start, job.prompt.ids) if format else None
        )
        self._first_stage: Stage = self._reader or reply
        ending = options.thought_ending
        self._budget = ThinkingBudget(ending, job, tokenizer) if ending else None
        self.has_fast_path = not (options.stops or ending) and job.sampling.logprobs is None
        """If not, `feed_middle` reads no step."""

    def feed_middle(self, ids: Sequence[int]) -> Sequence[Event] | None:
        """Reads a step that cannot end the reply, as most cannot. For any other, it gives None."""
        if not (
            self.has_fast_path
            and 0 < self.generated < self._sampling.max_tokens - len(ids)
            and self._sampling.stop_ids.isdisjoint(ids)
            and max(ids) < self._vocab_size
        ):
            return None
        if self._reader:
            for token_id in ids:
                self.generated += 1
                self._read(self._reader, token_id)
            return self._reply.take_events()
        self.generated += len(ids)
        text = "".join(map(self._decode, ids))
        return (Text(text),) if text else ()

    def feed(self, step: Step) -> Delta:
        """Ids that follow a stop in the same step are left out of everything, usage included."""
        if (events := self.feed_middle(step.token_ids)) is not None:
            return Delta(self.index, events, step.token_ids)
        before = self.generated
        finish: Finish | None = None
        stop: str | int | None = None
        if not before:
            self.cached_tokens = step.cached_tokens
        if self._options.discard_output:
            finish = Finish.LENGTH
        else:
            for token_id in self._within_budget(step) if self._budget else step.token_ids:
                if finish := self._add_token(token_id):
                    is_requested = token_id in self._options.requested_stop_ids
                    stop = token_id if is_requested else self._stop_spelling(token_id)
                    break
        if finish:
            self.next_job = None
            self._first_stage.finish(stopped=finish is Finish.STOP)
            if isinstance(self._reader, GuessedThought) and self._reader.was_text:
                self.reasoning_tokens = 0
            if self._reply.stopped_by is not None:
                finish, stop = Finish.STOP, self._reply.stopped_by
            elif isinstance(stop, str) and self._options.include_stop:
                self._reply.add_stop(stop)
            if finish is Finish.STOP and self._reply.call_count and not self._options.named_call:
                finish = Finish.TOOL_CALLS
        count = self.generated - before
        delta = Delta(self.index, self._reply.take_events(), step.token_ids[:count])
        delta.finish, delta.stop = finish, stop
        delta.ending = None if self.next_job else step.ending
        if step.scores or step.prompt_scores:
            delta.scores, delta.prompt_scores = step.scores[:count], step.prompt_scores
            _check_scores(delta)
        return delta

    def _within_budget(self, step: Step) -> Iterator[int]:
        """The step's ids, each after the one before it was read. A cut rewrites the step."""
        budget, reader = self._budget, self._reader
        assert budget
        for index, token_id in enumerate(step.token_ids):
            if forced := budget.in_place_of(token_id, bool(reader and reader.thinking)):
                step.token_ids = [*step.token_ids[:index], *forced]
                if step.scores:  # Nothing else could have been chosen.
                    mask = self._sampling.returns_mask
                    certain = [Score(i, 0.0, (), mask=[i] * mask) for i in forced]
                    step.scores = [*step.scores[:index], *certain]
                self.next_job = budget.next_job()
                yield from forced
                return
            yield token_id

    def _add_token(self, token_id: int) -> Finish | None:
        """Returns why the choice ends at this token, if it does."""
        sampling, reader = self._sampling, self._reader
        self.generated += 1
        self._reply.may_stop = self.generated > sampling.min_tokens
        if token_id >= self._vocab_size:
            self.unknown_tokens += 1
        is_stop = token_id in sampling.stop_ids or bool(self._stop_spelling(token_id))
        if not is_stop or (
            self._options.include_stop and token_id in self._options.requested_stop_ids
        ):
            if reader:
                self._read(reader, token_id)
            else:
                self._reply.feed(self._decode(token_id), token_id)
        stand_in = self._options.special_stops.stand_ins.get(token_id)
        if stand_in and not (reader and reader.thinking):
            self._reply.feed(stand_in)
        if is_stop or self._reply.stopped_by is not None:
            return Finish.STOP
        return Finish.LENGTH if self.generated == sampling.max_tokens else None

    def _stop_spelling(self, token_id: int) -> str | None:
        """The stop string that spells this special token, once `min_tokens` lets it stop."""
        return self._options.special_stops.whole.get(token_id) if self._reply.may_stop else None

    def _read(self, reader: ThinkingStage, token_id: int) -> None:
        was_thinking = reader.thinking
        reader.feed(self._decode(token_id), token_id)
        if was_thinking or reader.thinking:
            budget = self._budget  # The markers that end a thought at its limit are not thinking.
            self.reasoning_tokens = min(self.generated, budget.limit) if budget else self.generated


def _check_scores(delta: Delta) -> None:
    for score in (*delta.scores, *delta.prompt_scores):
        if math.isnan(score.logprob) or any(math.isnan(value) for _, value in score.top):
            raise InternalError("the engine gave a log probability that is not a number")
