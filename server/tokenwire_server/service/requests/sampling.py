"""Checks sampling options, fills in the defaults, and turns them into jobs."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from tokenwire.errors import ContextLengthError, InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import sampling_params
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Adapter, Job, Sampling
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.engines.base import Generator
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids, check_range
from tokenwire_server.output.choice import OutputOptions
from tokenwire_server.output.stops import SpecialStops
from tokenwire_server.service.model import ServedModel, given_values

_INT32_MAX = (1 << 31) - 1
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, _INT32_MAX),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "max_tokens": (0, _INT32_MAX),
    "min_tokens": (0, _INT32_MAX),
    "n": (1, LIMITS.max_choices),
}
_FALLBACK = SamplingParams(
    temperature=1,
    top_p=1,
    top_k=0,
    min_p=0,
    presence_penalty=0,
    frequency_penalty=0,
    repetition_penalty=1,
    skip_special_tokens=True,
    n=1,
)
_UNSET: dict[str, Any] = {
    **dict.fromkeys(("seed", "max_tokens", "logprobs")),
    **dict.fromkeys(("stop", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "ignore_eos"), False),
    **dict.fromkeys(("return_sampling_mask", "return_routed_experts"), False),
    "logit_bias": {},
    "min_tokens": 0,
}
DEFAULTABLE = {field.name for field, _ in _FALLBACK.ListFields()} - {"n"} | {"max_tokens"}


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of generation_config.json that vLLM applies, under our names."""
    defaults = {name: generation_config.get(name) for name in DEFAULTABLE}
    return defaults | {"max_tokens": generation_config.get("max_new_tokens")}


def default_sampling(values: Mapping[str, Any]) -> SamplingParams:
    defaults = SamplingParams()
    defaults.CopyFrom(_FALLBACK)
    defaults.MergeFrom(sampling_params(Fields(values)))
    _check_values(given_values(defaults), may_only_score=False)
    return defaults


def _check_values(given: Mapping[str, Any], may_only_score: bool) -> None:
    for name, value in given.items():
        if limits := _RANGES.get(name):
            check_range(value, f"sampling.{name}", *limits)
    if given.get("top_p") == 0:
        raise InvalidRequestError("must be above 0", field="sampling.top_p")
    if given.get("max_tokens") == 0 and not may_only_score:
        raise InvalidRequestError("must be at least 1, not 0", field="sampling.max_tokens")


class SamplingOptions:
    """One request's sampling options, checked, with the defaults filled in."""

    def __init__(
        self,
        model: ServedModel,
        engine: Generator,
        request: ChatRequest | CompletionRequest,
        may_only_score: bool = False,
    ) -> None:
        self._model, self._engine, self._request = model, engine, request
        # Plain values, as a proto builds a new object for each read of a list.
        self._given = given_values(request.sampling)
        _check_values(self._given, may_only_score)
        self.params = SimpleNamespace(**_UNSET | model.default_values | self._given)
        self._check_stops()
        self._check_tokens()
        self._check_details()
        if request.priority:
            model.require(Capability.PRIORITY, "priority")
        check_range(request.stream_interval, "stream_interval", 0, _INT32_MAX)
        self.stream_interval = request.stream_interval

    def output_options(self) -> OutputOptions:
        params = self.params
        return OutputOptions(
            skip_special=params.skip_special_tokens,
            discard_output=params.max_tokens == 0,
            stops=list(params.stop),
            special_stops=SpecialStops.of(
                params.stop, self._model.tokenizer, params.skip_special_tokens
            ),
            requested_stop_ids=frozenset(params.stop_token_ids),
            include_stop=params.include_stop_str_in_output,
        )

    def jobs(
        self,
        prompt: Prompt,
        field: str,
        grammar: str | None,
        prompt_logprobs: int | None,
        adapter: Adapter | None,
    ) -> list[Job]:
        """One job for each choice. `field` is where the prompt came from."""
        self._check_model_has_ids(prompt, field)
        params = self.params
        sampling = Sampling(
            max_tokens=self._max_tokens(len(prompt.ids), prompt.is_whole, field),
            min_tokens=params.min_tokens,
            stop_ids=self._stop_ids,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self._engine.vocab_size else 0,
            min_p=params.min_p,
            seed=None if params.seed == -1 else params.seed,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=dict(params.logit_bias),
            allowed_ids=list(params.allowed_token_ids),
            suppressed_ids=self._model.suppressed_ids,
            logprobs=params.logprobs,
            scored_ids=list(params.logprob_token_ids),
            returns_mask=params.return_sampling_mask,
            returns_experts=params.return_routed_experts,
            prompt_logprobs=prompt_logprobs,
            grammar=grammar,
        )
        if grammar:
            self._check_grammar_can_end()
        others = (replace(sampling, seed=_nth_seed(sampling.seed, n)) for n in range(1, params.n))
        priority, salt = self._request.priority, self._request.cache_salt
        return [Job(prompt, each, priority, salt, adapter) for each in (sampling, *others)]

    @property
    def _stop_ids(self) -> frozenset[int]:
        requested = frozenset(self.params.stop_token_ids)
        return requested if self.params.ignore_eos else requested | self._model.eos_ids

    def _check_model_has_ids(self, prompt: Prompt, field: str) -> None:
        """Some released tokenizers have more ids than their model. Such an id would crash it."""
        tokenizer, size = self._model.tokenizer, self._engine.vocab_size
        if tokenizer.vocab_size > size and (highest := max(prompt.ids, default=0)) >= size:
            raise InvalidRequestError(
                f"holds the token {tokenizer.spelling(highest)!r}, whose id {highest} the "
                f"tokenizer has but the model lacks; its ids are 0 to {size - 1}",
                field=field,
                numbers={"value": highest, "vocab_size": size},
            )

    def _max_tokens(self, prompt: int, is_whole: bool, field: str) -> int:
        params, context = self.params, self._engine.context_length
        numbers = {"prompt_tokens": prompt, "context_length": context}
        if not prompt:
            raise InvalidRequestError("gives a prompt with no tokens", field=field)
        if prompt >= context:
            raise ContextLengthError(
                f"this model's maximum context length is {context} tokens, and the prompt has "
                f"{prompt}{'' if is_whole else ' or more'}, which leaves no room for output",
                field=field,
                numbers=numbers,
            )
        limit = room = context - prompt
        if params.max_tokens is not None:
            limit = min(max(params.max_tokens, 1), room)
        asked = self._given.get("max_tokens", 0)
        clamps = isinstance(self._request, ChatRequest) and self._request.clamp_max_tokens
        if asked > room and not (clamps or self._model.clamp_max_tokens):
            raise ContextLengthError(
                f"this model's maximum context length is {context} tokens, so at most {room} fit "
                f"after a prompt of {prompt}, not {asked}; with --clamp-max-tokens the server "
                "would lower the limit",
                field="sampling.max_tokens",
                numbers=numbers | {"max_tokens": asked},
            )
        check_range(params.min_tokens, "sampling.min_tokens", 0, limit)
        return limit

    def _check_stops(self) -> None:
        check_count(self.params.stop, "sampling.stop", LIMITS.max_stop_strings)
        for index, stop in enumerate(self.params.stop):
            if not 0 < len(stop) <= LIMITS.max_stop_string_length:
                raise InvalidRequestError(
                    f"must have 1 to {LIMITS.max_stop_string_length} characters, not {len(stop)}",
                    field=f"sampling.stop[{index}]",
                    numbers={"value": len(stop), "limit": LIMITS.max_stop_string_length},
                )

    def _check_tokens(self) -> None:
        params = self.params
        for name, limit in (
            ("stop_token_ids", LIMITS.max_stop_token_ids),
            ("allowed_token_ids", LIMITS.max_token_rules),
            ("logprob_token_ids", LIMITS.max_logprob_token_ids),
            ("logit_bias", LIMITS.max_token_rules),
        ):
            if ids := getattr(params, name):
                field = f"sampling.{name}"
                check_count(ids, field, limit)
                check_ids(ids, field, self._engine.vocab_size, indexed=name != "logit_bias")
        for token_id, bias in params.logit_bias.items():
            check_range(bias, f"sampling.logit_bias[{token_id}]", -100, 100)
        most = max(self._engine.max_logprobs, len(params.logprob_token_ids))
        check_range(params.logprobs or 0, "sampling.logprobs", 0, most)
        allowed = set(params.allowed_token_ids) - self._model.suppressed_ids
        if params.allowed_token_ids and not allowed:
            problem = "has only ids that suppress_tokens in generation_config.json rules out"
            raise InvalidRequestError(problem, field="sampling.allowed_token_ids")
        if params.min_tokens and allowed and allowed <= self._stop_ids | self._model.eos_ids:
            problem = "has only ids that end the sequence, which min_tokens forbids"
            raise InvalidRequestError(problem, field="sampling.allowed_token_ids")

    def _check_details(self) -> None:
        """Also turns on the scores that the details come with."""
        params = self.params
        if count := len(params.logprob_token_ids):
            if params.logprobs not in (None, 0, count):
                problem = f"must be unset, 0 or {count}, as logprob_token_ids says what to score"
                raise InvalidRequestError(problem, field="sampling.logprobs")
            params.logprobs = count
        if params.return_sampling_mask:
            self._model.require(Capability.SAMPLING_MASK, "sampling.return_sampling_mask")
            params.logprobs = params.logprobs or 0
        if params.return_routed_experts:
            self._model.require(Capability.ROUTED_EXPERTS, "sampling.return_routed_experts")
            if params.stop:
                problem = "cannot be used with return_routed_experts; use stop_token_ids"
                raise InvalidRequestError(problem, field="sampling.stop")

    def _check_grammar_can_end(self) -> None:
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
            if getattr(self.params, name):
                problem = "cannot be used with a forced output format or tool call"
                raise InvalidRequestError(problem, field=f"sampling.{name}")


def _nth_seed(seed: int | None, n: int) -> int | None:
    """Wraps around as an int64 does, and steps over -1, which vLLM reads as no seed."""
    if seed is None:
        return None
    wrapped = (seed + n + (1 << 63)) % (1 << 64) - (1 << 63)
    return 1 << 62 if wrapped == -1 else wrapped
