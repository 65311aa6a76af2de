"""Everything that was loaded for the served model, and its description."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from tokenwire.errors import UnsupportedError
from tokenwire.v1 import model_pb2
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.model_pb2 import Model, TokenizerInfo
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.engines.base import AnyEngine, Engine
from tokenwire_server.formats.format import Format
from tokenwire_server.images.placing import ImagePlacer
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.prompts.builder import PromptBuilder
from tokenwire_server.prompts.jinja.pairs import PairRenderer
from tokenwire_server.prompts.raw import infilling
from tokenwire_server.prompts.renderer import Renderer
from tokenwire_server.service.known_messages import KnownMessages
from tokenwire_server.service.tasks import GenerateTask, Task, task_for
from tokenwire_server.tokenizers.base import Tokenizer

_Task = TypeVar("_Task", bound=Task)
_NO_TEMPLATE = (
    "the model has no chat template; the operator can give one with --chat-template, "
    "or let vLLM render chats with --use-vllm-tokenizer"
)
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
    pair_renderer: PairRenderer | None = None
    """For a reranker that reads its query and document in a prompt."""
    task: Task = field(default_factory=Task)
    eos_ids: frozenset[int]
    suppressed_ids: frozenset[int] = frozenset()
    """The ids that the model must never generate."""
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

    def with_engine(self, engine: AnyEngine) -> Self:
        # transformers skips an id that the model lacks. An engine would write past its logits.
        suppressed = frozenset(i for i in self.suppressed_ids if 0 <= i < engine.vocab_size)
        return replace(self, task=task_for(engine, self.tokenizer), suppressed_ids=suppressed)

    @property
    def engine(self) -> Engine | None:
        return self.task.engine

    def require(self, capability: Capability, field: str = "") -> None:
        if why := self.missing.get(capability):
            raise _unsupported(capability, why, field)

    def task_offering(self, capability: Capability, kind: type[_Task]) -> _Task:
        """The model's task, for a call that needs a capability which only tasks of `kind` offer."""
        self.require(capability)
        if not isinstance(self.task, kind):
            raise _unsupported(capability, self.task.explanation)
        return self.task

    @cached_property
    def missing(self) -> Missing:
        """Each capability that the model lacks, with the reason. Later reasons win."""
        lacks = {
            **({} if self.renderer else dict.fromkeys(_NEEDING_A_TEMPLATE, _NO_TEMPLATE)),
            **self.disabled,
            **self.task.missing,
            **(self.renderer.missing if self.renderer else {}),
        }
        return lacks | self._missing_in_consequence(lacks)

    def _missing_in_consequence(self, lacks: Missing) -> dict[Capability, str]:
        tokenizer, more = self.tokenizer, {}
        if isinstance(self.task, GenerateTask) and not self.eos_ids:
            more[Capability.STRUCTURED_OUTPUT] = "the model has no end-of-sequence token"
        if not self.images:
            more[Capability.IMAGES] = lacks.get(Capability.IMAGES, "the model reads only text")
        if Capability.TOOLS in lacks:
            more[Capability.AUTO_TOOL_CHOICE] = lacks[Capability.TOOLS]
        elif not self.format.reads_calls:
            more[Capability.AUTO_TOOL_CHOICE] = (
                "no parser reads this model's tool calls, as "
                f"{self.facts.tool_call_parser_reason}; the operator can name one with "
                "--tool-call-parser, and required or named calls work without"
            )
        if why_not := lacks.get(Capability.COMPLETIONS) or infilling.obstacle(tokenizer):
            more[Capability.FILL_IN_THE_MIDDLE] = why_not
        if not tokenizer.supports_offsets:
            more[Capability.OFFSETS] = f"the {self.facts.tokenizer.backend} backend has no offsets"
        return more

    @cached_property
    def prompts(self) -> PromptBuilder:
        if not self.renderer:
            raise _unsupported(Capability.TOKENIZE_CHAT, _NO_TEMPLATE)
        return PromptBuilder(self.renderer, self.tokenizer, self.format, self.eos_ids)

    @cached_property
    def default_values(self) -> dict[str, Any]:
        return given_values(self.defaults)

    @cached_property
    def context_length(self) -> int | None:
        return self.description.context_length or None

    @property
    def id_limit(self) -> int:
        """One more than the highest id that the model can have sampled."""
        return (self.engine or self.tokenizer).vocab_size

    @cached_property
    def description(self) -> Model:
        tokenizer = self.tokenizer
        model = Model(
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
        self.task.describe(model)
        return model


def _unsupported(capability: Capability, why: str, field: str = "") -> UnsupportedError:
    return UnsupportedError(f"{capability} is not supported: {why}", field=field)
