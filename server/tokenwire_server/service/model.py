"""Everything that was loaded for the served model, and its description."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire.v1 import model_pb2
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.model_pb2 import Limits, Model, PoolingInfo, TokenizerInfo
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.engines.base import Engine, Generator, Pooler
from tokenwire_server.formats.format import Format
from tokenwire_server.images.placing import ImagePlacer
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.prompts.builder import PromptBuilder
from tokenwire_server.prompts.raw import infilling
from tokenwire_server.prompts.raw.passages import PassageEncoder
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.service.known_messages import KnownMessages
from tokenwire_server.tokenizers.base import Tokenizer

_NEEDING_A_TEMPLATE = (
    Capability.CHAT,
    Capability.TOKENIZE_CHAT,
    Capability.TOOLS,
    Capability.REASONING_EFFORT,
    Capability.IMAGES,
)


def given_values(params: SamplingParams) -> dict[str, Any]:
    return {field.name: value for field, value in params.ListFields()}


@dataclass(kw_only=True)
class ServedModel:
    facts: Model
    """The name, formats and reasons, as start-up decided them."""
    tokenizer: Tokenizer
    renderer: Renderer | None
    engine: Generator | None
    pooler: Pooler | None = None
    """A model has this or `engine`, or neither if the server only tokenizes."""
    eos_ids: frozenset[int]
    defaults: SamplingParams
    format: Format
    images: ImagePlacer | None = None
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The operator's template variables, for requests that do not set them."""
    tokenizer_config: str = ""
    clamp_max_tokens: bool = False
    known_messages: KnownMessages = field(default_factory=KnownMessages)
    disabled: Missing = field(default_factory=dict)
    """The capabilities that the operator turned off, or that start-up found not to work."""

    @cached_property
    def missing(self) -> Missing:
        lacks = dict(self.disabled)
        if self.engine:
            lacks.update(self.engine.missing)
            if not self.eos_ids:
                lacks[Capability.STRUCTURED_OUTPUT] = "the model has no end-of-sequence token"
        else:
            why = self.task_reason
            lacks |= dict.fromkeys(
                (
                    Capability.CHAT,
                    Capability.COMPLETIONS,
                    Capability.STRUCTURED_OUTPUT,
                    Capability.PRIORITY,
                    Capability.ADAPTERS,
                    Capability.UPDATE_WEIGHTS,
                    Capability.TRANSFER_WEIGHTS,
                    Capability.SLEEP,
                    Capability.PAUSE,
                ),
                why,
            )
        lacks |= dict.fromkeys((Capability.EMBED, Capability.RERANK), self.task_reason)
        if self.pooler:
            del lacks[Capability.PRIORITY], lacks[Capability(self.task)]
            lacks.update(self.pooler.missing)
        if self.renderer:
            lacks.update(self.renderer.missing)
        else:
            why = (
                "the model has no chat template; the operator can give one with --chat-template, "
                "or let vLLM render chats with --use-vllm-tokenizer"
            )
            lacks = dict.fromkeys(_NEEDING_A_TEMPLATE, why) | lacks
        if not self.images:
            lacks.setdefault(Capability.IMAGES, "the model reads only text")
        if Capability.TOOLS in lacks:
            lacks[Capability.AUTO_TOOL_CHOICE] = lacks[Capability.TOOLS]
        elif not self.format.reads_calls:
            lacks[Capability.AUTO_TOOL_CHOICE] = (
                "no parser reads this model's tool calls, as "
                f"{self.facts.tool_call_parser_reason}; the operator can name one with "
                "--tool-call-parser, and required or named calls work without"
            )
        if why_not := lacks.get(Capability.COMPLETIONS) or infilling.obstacle(self.tokenizer):
            lacks[Capability.FILL_IN_THE_MIDDLE] = why_not
        if not self.tokenizer.supports_offsets:
            lacks[Capability.OFFSETS] = f"the {self.facts.tokenizer.backend} backend has no offsets"
        return lacks

    @property
    def any_engine(self) -> Engine | None:
        return self.engine or self.pooler

    @property
    def task(self) -> str:
        return self.pooler.pooling.task if self.pooler else "generate" if self.engine else ""

    @property
    def task_reason(self) -> str:
        return (
            f"this model's task is to {self.task}"
            if self.task
            else "the server runs with --engine none"
        )

    @cached_property
    def prompts(self) -> PromptBuilder:
        assert self.renderer
        return PromptBuilder(self.renderer, self.tokenizer, self.format, self.eos_ids)

    @cached_property
    def passages(self) -> PassageEncoder:
        assert self.pooler
        return PassageEncoder(self.tokenizer, self.pooler.pooling.lower_case)

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return given_values(self.defaults)

    @cached_property
    def context_length(self) -> int | None:
        return self.description.context_length or None

    @property
    def id_limit(self) -> int:
        """One more than the highest id that the model can have sampled."""
        return self.any_engine.vocab_size if self.any_engine else self.tokenizer.vocab_size

    def require(self, capability: Capability, field: str = "") -> None:
        if why := self.missing.get(capability):
            raise UnsupportedError(f"{capability} is not supported: {why}", field=field)

    @cached_property
    def description(self) -> Model:
        tokenizer = self.tokenizer
        model = Model(
            engine=self.any_engine.name if self.any_engine else "none",
            task=self.task,
            pooling=_describe_pooling(self.pooler) if self.pooler else None,
            tokenizer=TokenizerInfo(
                fingerprint=tokenizer.fingerprint,
                vocab_size=tokenizer.vocab_size,
                bos_token_id=tokenizer.bos_token_id,
                eos_token_id=tokenizer.eos_token_id,
                special_tokens=tokenizer.special_tokens,
            ),
            eos_token_ids=sorted(self.eos_ids),
            default_sampling=self.defaults,
            limits=LIMITS,
            capabilities=[
                model_pb2.Capability(
                    name=name, supported=name not in self.missing, reason=self.missing.get(name)
                )
                for name in Capability
            ],
        )
        model.MergeFrom(self.facts)
        if self.images and self.images.max_images:
            model.limits.max_images = min(LIMITS.max_images, self.images.max_images)
        if self.any_engine:
            model.context_length = self.any_engine.context_length
        if self.engine:
            model.limits.MergeFrom(Limits(max_logprobs=self.engine.max_logprobs))
        return model


def _describe_pooling(pooler: Pooler) -> PoolingInfo:
    own = pooler.pooling
    return PoolingInfo(
        mode=own.mode,
        normalized=own.normalized,
        dimensions=pooler.dimensions,
        can_shorten=own.can_shorten,
        trained_dimensions=own.trained_dimensions,
        prompts=own.prompts,
        default_prompt_name=own.default_prompt_name,
    )
