"""A request, checked and rendered: the choices that are to be generated."""

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Adapter, Routing
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.intake.limits import check_range
from tokenwire_server.output.choice import Choice, OutputOptions
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.kv_transfer import KvTransfer
from tokenwire_server.service.requests.sampling import SamplingOptions
from tokenwire_server.service.tasks import GenerateTask


class Plan:
    """Construction does only cheap checks. `prepare` does the rest, and may run in a thread."""

    choice_count: int
    """Known before `choices` is filled."""
    needs_grammar: bool

    def __init__(
        self,
        model: ServedModel,
        capability: Capability,
        request: ChatRequest | CompletionRequest,
        adapter: Adapter | None,
        may_only_score: bool = False,
    ) -> None:
        self.model, self.request, self.adapter = model, request, adapter
        self.engine = engine = model.task_offering(capability, GenerateTask).engine
        self.sampling = SamplingOptions(model, engine, request, may_only_score)
        check_range(request.prompt_logprobs, "prompt_logprobs", 0, engine.max_logprobs)
        self.n: int = self.sampling.params.n
        self.choices: list[Choice] = []
        self.routing = Routing()
        self.transfer: KvTransfer | None = None

    def prepare(self) -> None:
        """Fills `choices` anew. If it ran out of memory halfway, it is called again."""
        raise NotImplementedError

    @property
    def model_name(self) -> str:
        return self.adapter.name if self.adapter else self.model.facts.name

    @property
    def generated(self) -> int:
        return sum(choice.generated for choice in self.choices)

    def usage(self) -> Usage:
        firsts = self.choices[:: self.n]
        prompt = sum(len(choice.job.prompt.ids) for choice in firsts)
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=self.generated,
            total_tokens=prompt + self.generated,
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def _add_choices(
        self, prompt: Prompt, field: str, grammar: str | None, output: OutputOptions
    ) -> None:
        """Adds `n` choices for the prompt. `field` is where it came from."""
        request = self.request
        scored = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        for job in self.sampling.jobs(prompt, field, grammar, scored, self.adapter):
            job.routing = self.routing
            if self.transfer:
                self.transfer.prepare(job, is_first=not self.choices)
            self.choices.append(Choice(len(self.choices), job, output, self.model.tokenizer))
