"""Turns what each step added to a choice into the parts of a reply. It does no I/O."""

from collections.abc import Sequence
from typing import Any, Generic

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire_server.chat.job import Score
from tokenwire_server.output.reply import Delta
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.reply_parts import Chunk, ReplyPart
from tokenwire_server.service.requests.output import FINISH_REASONS
from tokenwire_server.service.state.admission import CHOICES_AT_ONCE
from tokenwire_server.work import stop_if_abandoned


class Encoder(Generic[Chunk]):
    """A subclass for each kind of chunk says how the output is cut, and how a reply opens."""

    chunk_class: type[Chunk]

    def __init__(self, plan: Plan, repeats_usage: bool) -> None:
        """`repeats_usage`: running usage goes in every part, and not in the first alone."""
        self._repeats_usage = repeats_usage
        self._plan = plan
        self._returns_ids = plan.request.return_token_ids
        self._reports_usage = plan.request.return_running_usage
        if self._reports_usage and repeats_usage and plan.choice_count > CHOICES_AT_ONCE:
            problem = f"is only for up to {CHOICES_AT_ONCE} choices, as each chunk adds them all up"
            raise InvalidRequestError(problem, field="return_running_usage")
        self._unfinished = plan.choice_count
        self._has_begun = False
        self._first_version = ""
        self._versions: dict[int, str] = {}  # Of the weights that gave each choice's last step.
        self._unsent_weight_changes: dict[int, list[tuple[int, str]]] = {}

    def encode(self, delta: Delta, weights_version: str) -> list[ReplyPart[Chunk]]:
        """Gives no part if the delta has nothing for the caller."""
        if self._versions.get(delta.index) is not weights_version:
            self._note_version(delta, weights_version)
        has_details = self._returns_ids or delta.scores or delta.finish
        if not (parts := self._parts(delta, bool(has_details))):
            return parts
        if not self._has_begun or self._unsent_weight_changes:
            self._tell_versions(parts[0])
        if has_details:
            self._add_details(self._details(parts[-1]), delta)
        if self._reports_usage:
            for part in parts:
                self._details(part).running_usage.CopyFrom(self._plan.usage())
            self._reports_usage = self._repeats_usage
        return parts

    def add_prompt_scores(self, part: ReplyPart[Chunk]) -> None:
        """A long prompt has millions of scores, so this runs in a thread."""
        scores, part.prompt_scores = part.prompt_scores, ()
        logprobs = self._details(part).prompt_logprobs
        for score in scores:
            stop_if_abandoned()
            logprobs.append(self._scored(score))

    def _parts(self, delta: Delta, has_details: bool) -> list[ReplyPart[Chunk]]:
        """Gives at least one part if the delta has details."""
        raise NotImplementedError

    def _details(self, part: ReplyPart[Chunk]) -> Chunk:
        if part.details is None:
            part.details = self.chunk_class()
        return part.details

    def _describe_prompt(self, part: ReplyPart[Chunk], scores: Sequence[Score]) -> None:
        job, details = self._plan.choices[part.index].job, self._details(part)
        if self._returns_ids:
            details.prompt_token_ids.extend(job.prompt.ids)
        if job.sampling.prompt_logprobs is not None:
            details.prompt_logprobs.append(self._token(job.prompt.ids[0]))
            part.prompt_scores = scores

    def _add_details(self, details: Chunk, delta: Delta) -> None:
        if self._returns_ids:
            details.token_ids.extend(delta.token_ids)
        if delta.scores:
            details.logprobs.extend(map(self._scored, delta.scores))
        if delta.finish:
            details.finish_reason = FINISH_REASONS[delta.finish]
            if isinstance(delta.stop, str):
                details.stop_string = delta.stop
            elif delta.stop is not None:
                details.stop_token_id = delta.stop
            if ending := delta.ending:
                details.routed_experts = ending.experts
                if ending.kv_transfer and self._plan.transfer:
                    details.kv_transfer_params = self._plan.transfer.answer(ending.kv_transfer)
            self._unfinished -= 1
            if not self._unfinished:
                details.usage.CopyFrom(self._plan.usage())

    def _note_version(self, delta: Delta, version: str) -> None:
        self._first_version = self._first_version or version
        if delta.index in self._versions or version != self._first_version:
            position = self._plan.choices[delta.index].generated - len(delta.token_ids)
            self._unsent_weight_changes.setdefault(delta.index, []).append((position, version))
        self._versions[delta.index] = version

    def _tell_versions(self, part: ReplyPart[Chunk]) -> None:
        if not self._has_begun:
            self._details(part).weights_version, self._has_begun = self._first_version, True
        for position, version in self._unsent_weight_changes.pop(part.index, ()):
            self._details(part).weights_changes.add(token_index=position, weights_version=version)

    def _scored(self, score: Score) -> TokenLogprob:
        top = [self._token(token_id, logprob=logprob) for token_id, logprob in score.top]
        return self._token(
            score.token_id,
            logprob=score.logprob,
            top=top,
            rank=score.rank,
            sampling_mask=score.mask,
        )

    def _token(self, token_id: int, **more: Any) -> TokenLogprob:
        piece = self._plan.model.tokenizer.pieces[token_id]
        return TokenLogprob(
            token_id=token_id, piece=piece, text=piece.decode(errors="replace"), **more
        )
