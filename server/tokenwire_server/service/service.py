"""The RPCs, with proto messages in and out. Every call is opened by `_open`."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tokenwire.errors import (
    DeadlineExceededError,
    ModelNotFoundError,
    TokenwireError,
    UnavailableError,
)
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.audio_pb2 import TranscribeChunk, TranscribeRequest, TranscribeResponse
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest, ChatResponse
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionRequest, CompletionResponse
from tokenwire.v1.embedding_pb2 import (
    ClassifyRequest,
    ClassifyResponse,
    EmbedRequest,
    EmbedResponse,
    RerankRequest,
    RerankResponse,
)
from tokenwire.v1.model_pb2 import GetModelRequest, ListModelsRequest, ListModelsResponse, Model
from tokenwire.wire.fold import ChatFold, CompletionFold, fold_transcript
from tokenwire_server.chat.job import Adapter
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.keys import Keys, Team
from tokenwire_server.intake.limits import CLIENT_TIMEOUT
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.service.admin.adapters import Adapters
from tokenwire_server.service.admin.rpcs import LocalAdmin
from tokenwire_server.service.audio.plan import SpeechPlan
from tokenwire_server.service.audio.run import Send, transcribe
from tokenwire_server.service.generation.chat import ChatEncoder, ChatPlan
from tokenwire_server.service.generation.completion import CompletionEncoder, CompletionPlan
from tokenwire_server.service.generation.encoding import Encoder
from tokenwire_server.service.generation.generate import Generations
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.pooling.classify import ClassifyPlan
from tokenwire_server.service.pooling.embed import EmbedPlan
from tokenwire_server.service.pooling.plan import PoolingPlan, Request, Response
from tokenwire_server.service.pooling.rerank import RerankPlan
from tokenwire_server.service.pooling.run import pool
from tokenwire_server.service.preparing import Preparer
from tokenwire_server.service.reply_parts import (
    Chunk,
    Collector,
    Sink,
    chat_chunk,
    completion_chunk,
)
from tokenwire_server.service.requests.kv_transfer import KvTransfer
from tokenwire_server.service.state.admission import Admission
from tokenwire_server.service.state.gate import Gate
from tokenwire_server.service.state.lifecycle import Lifecycle, State
from tokenwire_server.service.state.load import Load
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.state.scrapes import Scrapes
from tokenwire_server.service.state.shared import SharedState
from tokenwire_server.service.tasks import GenerateTask
from tokenwire_server.service.tokenizer.chat_batch import tokenize_chat_batch
from tokenwire_server.service.tokenizer.detokenize_chat import detokenize_chat
from tokenwire_server.service.tokenizer.render import render_chat, render_completion
from tokenwire_server.service.tokenizer.tokenize import (
    TextStream,
    detokenize,
    tokenize,
    tokenize_chat,
)
from tokenwire_server.telemetry.metrics import Metrics
from tokenwire_server.telemetry.tracing import Tracer

_Response = TypeVar("_Response")
_Plan = TypeVar("_Plan", bound=Plan)


class Service:
    def __init__(
        self,
        *,
        api_keys: Collection[str] = (),
        admin_keys: Collection[str] = (),
        has_keyless_rendering: bool = False,
        model_name: str = "",
        max_sequences: int | None = None,
        tracer: Tracer | None = None,
        media_domains: Collection[str] = (),
        budget: Budget | None = None,
        client_timeout: float = CLIENT_TIMEOUT,
        workers: WorkerGroup = SINGLE_WORKER,
    ) -> None:
        """`api_keys` may be a mapping, which has each key's team."""
        self.workers = workers
        self.worker_id = secrets.token_hex(8)
        workers.join(self)
        gate = Gate()
        self.budget = budget or Budget()
        self.lifecycle = Lifecycle(gate, workers, self.budget.replying)
        self.metrics = Metrics(model_name, workers.shared_count(Count.ENDED_CALLS))
        self.model: ServedModel | None = None
        self.keys = Keys(api_keys, admin_keys)
        self._keyless = {"RenderChat", "RenderCompletion"} if has_keyless_rendering else set()
        self.adapters = Adapters(workers)
        self._tracer = tracer
        self._preparer = Preparer(media_domains)
        self.client_timeout = client_timeout
        self.budget.report_to(self.metrics)
        self.admission = admission = Admission(max_sequences, self.metrics, workers)
        self.load = Load(admission, self.metrics)
        self.scrapes = Scrapes(self.metrics, admission, workers)
        self._shared = SharedState(admission, gate, self.lifecycle, self.metrics)
        self._generations = Generations(self._shared, self._preparer, client_timeout)
        self.admin = LocalAdmin(self.adapters, workers, self._open_as_admin, self._admin_model)
        self.metrics.gauge("paused", "1 while new generations are held.", lambda: not gate.is_open)
        self.metrics.gauge("active_calls", "Open calls.", lambda: len(self.lifecycle.calls))
        self.metrics.gauge("ready", "1 while ready.", lambda: self.lifecycle.state is State.READY)

    def attach(self, model: ServedModel) -> None:
        """From here on, closing the service stops its engine. Calls wait for the state READY."""
        self.model = model
        if isinstance(model.task, GenerateTask):
            self.admission.fit_to(model.task.engine.batch_size)
            self.load.batch_size = model.task.engine.batch_size
        self.admin.attach(model, self._shared)
        if engine := model.engine:
            engine.begin()
            self.metrics.gauge(
                "engine_jobs",
                "Sequences submitted to the engine and not yet finished.",
                lambda: engine.active_jobs,
            )
        if cache := model.renderer and model.renderer.cache:
            self.metrics.cache_lookups = lambda: {"hit": cache.hits, "miss": cache.misses}
        if placer := model.images:
            self.metrics.image_lookups = lambda: {"hit": placer.hits, "miss": placer.misses}

    def close(self) -> None:
        self._preparer.threads.close()
        if self.model and self.model.engine:
            self.model.engine.close()
        self.adapters.close()

    def authorize(self, caller: Caller) -> None:
        """For routes and RPCs that are not the service's own."""
        self.keys.check(caller)

    def authorize_admin(self, caller: Caller) -> None:
        self.keys.check_admin(caller)

    @contextmanager
    def receiving(self, method: str, caller: Caller, needs_admin_key: bool) -> Iterator[None]:
        """Checks the key before a request is read. A call that ends in this block is counted."""
        try:
            if method not in self._keyless:
                (self.authorize_admin if needs_admin_key else self.authorize)(caller)
            yield
        except (TokenwireError, asyncio.CancelledError):
            with self._open(method, caller):
                raise

    async def confirm_key(self, caller: Caller) -> None:
        self.authorize(caller)

    async def team_of(self, caller: Caller) -> Team:
        return self.keys.check(caller)

    async def confirm_uploader(self, caller: Caller, needs_admin_key: bool) -> None:
        """There is nothing to do, as `authorize` or `authorize_admin` has checked the key."""

    async def open_generations(self) -> int:
        return sum(await self.workers.everywhere(self._local_generations))

    async def _local_generations(self) -> int:
        return sum(call.uses_engine for call in self.lifecycle.calls)

    async def exposition(self, must_be_fresh: bool) -> bytes:
        return await self.scrapes.text(must_be_fresh)

    def load_metrics(self) -> dict[str, float]:
        return self.load.named_metrics()

    async def health(self) -> tuple[bool, bool]:
        """Whether the server is live, and whether it is ready."""
        return self.lifecycle.state is not State.DEAD, self.lifecycle.state is State.READY

    async def get_model(self, request: GetModelRequest, caller: Caller) -> Model:
        description = await self._unary("GetModel", request, caller, self._describe)
        description.team = self.keys.team_of(caller).name
        return description

    async def list_models(self, request: ListModelsRequest, caller: Caller) -> ListModelsResponse:
        with self._open("ListModels", caller):
            facts, response = self._model_for(caller).facts, ListModelsResponse()
            for name in (facts.name, *facts.other_names):
                response.models.add(name=name)
            for name in self.adapters.names:
                response.models.add(name=name, parent=facts.name)
            return response

    async def embed(self, request: EmbedRequest, caller: Caller) -> EmbedResponse:
        return await self._pool("Embed", EmbedPlan, request, caller)

    async def rerank(self, request: RerankRequest, caller: Caller) -> RerankResponse:
        return await self._pool("Rerank", RerankPlan, request, caller)

    async def classify(self, request: ClassifyRequest, caller: Caller) -> ClassifyResponse:
        return await self._pool("Classify", ClassifyPlan, request, caller)

    async def transcribe(self, request: TranscribeRequest, caller: Caller) -> TranscribeResponse:
        chunks: list[TranscribeChunk] = []

        async def keep(chunk: TranscribeChunk) -> None:
            chunks.append(chunk)

        await self._transcribe("Transcribe", request, caller, keep)
        return fold_transcript(chunks)

    async def transcribe_stream(
        self, request: TranscribeRequest, caller: Caller, send: Send
    ) -> None:
        async def send_in_time(chunk: TranscribeChunk) -> None:
            try:
                await asyncio.wait_for(send(chunk), self.client_timeout)
            except TimeoutError:
                problem = f"the caller has read nothing for {self.client_timeout:g} seconds"
                raise DeadlineExceededError(problem) from None

        await self._transcribe("TranscribeStream", request, caller, send_in_time)

    async def tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        return await self._unary("Tokenize", request, caller, tokenize)

    async def tokenize_chat(
        self, request: pb.TokenizeChatRequest, caller: Caller
    ) -> pb.TokenizeChatResponse:
        return await self._unary("TokenizeChat", request, caller, tokenize_chat)

    async def tokenize_chat_batch(
        self, request: pb.TokenizeChatBatchRequest, caller: Caller
    ) -> pb.TokenizeChatBatchResponse:
        with self._open("TokenizeChatBatch", caller):
            self._model_for(caller)
            model_for = partial(self._model_for, caller)
            return await tokenize_chat_batch(request, model_for, self._preparer, caller.memory)

    async def render_chat(self, request: ChatRequest, caller: Caller) -> pb.RenderResponse:
        return await self._unary("RenderChat", request, caller, render_chat)

    async def render_completion(
        self, request: CompletionRequest, caller: Caller
    ) -> pb.RenderResponse:
        return await self._unary("RenderCompletion", request, caller, render_completion)

    async def detokenize(
        self, request: pb.DetokenizeRequest, caller: Caller
    ) -> pb.DetokenizeResponse:
        return await self._unary("Detokenize", request, caller, detokenize)

    async def detokenize_chat(
        self, request: pb.DetokenizeChatRequest, caller: Caller
    ) -> ChatResponse:
        return await self._unary("DetokenizeChat", request, caller, detokenize_chat)

    async def detokenize_stream(
        self, requests: AsyncIterable[pb.DetokenizeStreamRequest], caller: Caller
    ) -> AsyncGenerator[pb.DetokenizeStreamResponse, None]:
        with self._open("DetokenizeStream", caller):
            model = self._model_for(caller)
            stream = TextStream(model.tokenizer)
            async for request in requests:
                self._check_name(model, request.model)
                skip = (
                    request.skip_special_tokens if request.HasField("skip_special_tokens") else None
                )
                feed = partial(stream.feed, request, skip)
                text = await self._preparer.tokenize(model, request, caller.memory, feed)
                yield pb.DetokenizeStreamResponse(text=text)
            if rest := stream.flush():
                yield pb.DetokenizeStreamResponse(text=rest)

    async def chat(self, request: ChatRequest, caller: Caller) -> ChatResponse:
        fold = ChatFold()
        sink = Collector[ChatChunk](lambda part: fold.add(chat_chunk(part)))
        await self._generate("Chat", ChatPlan, ChatEncoder, request, caller, sink)
        return fold.result()

    async def chat_stream(
        self, request: ChatRequest, caller: Caller, sink: Sink[ChatChunk]
    ) -> None:
        await self._generate("ChatStream", ChatPlan, ChatEncoder, request, caller, sink)

    async def complete(self, request: CompletionRequest, caller: Caller) -> CompletionResponse:
        fold = CompletionFold()
        sink = Collector[CompletionChunk](lambda part: fold.add(completion_chunk(part)))
        await self._generate("Complete", CompletionPlan, CompletionEncoder, request, caller, sink)
        return fold.result()

    async def complete_stream(
        self, request: CompletionRequest, caller: Caller, sink: Sink[CompletionChunk]
    ) -> None:
        await self._generate(
            "CompleteStream", CompletionPlan, CompletionEncoder, request, caller, sink
        )

    def _open(self, method: str, caller: Caller) -> OpenCall:
        caller.memory.belongs_to(team := self.keys.team_of(caller))
        return OpenCall(method, caller, team.name, self.lifecycle.calls, self.metrics, self._tracer)

    @contextmanager
    def _open_as_admin(self, method: str, caller: Caller) -> Iterator[None]:
        with self._open(method, caller):
            self.authorize_admin(caller)
            self._admin_model()
            yield

    def _model_for(
        self, caller: Caller, request: Any = None, is_keyless: bool = False
    ) -> ServedModel:
        """Checks the key and the model's name, and makes `cache_salt` private to that team."""
        team = self.keys.team_of(caller) if is_keyless else self.keys.check(caller)
        model = self._ready_model()
        self._check_name(model, getattr(request, "model", ""))
        if hasattr(request, "cache_salt"):
            request.cache_salt = self.keys.private_salt(team, request.cache_salt)
        return model

    def _ready_model(self) -> ServedModel:
        if self.model is None or not self.lifecycle.takes_calls:
            raise UnavailableError(self.lifecycle.state.value)
        return self.model

    def _admin_model(self) -> ServedModel:
        """A drain takes admin calls, since paused calls cannot finish without them."""
        if self.model and self.lifecycle.state is State.DRAINING:
            return self.model
        return self._ready_model()

    def _check_name(self, model: ServedModel, name: str) -> None:
        facts = model.facts
        if not name or name == facts.name or name in facts.other_names or name in self.adapters:
            return
        served = ", ".join(map(repr, [facts.name, *facts.other_names, *self.adapters.names]))
        problem = f"{name[:100]!r} is not served here; this server has {served}"
        raise ModelNotFoundError(problem, field="model")

    def _describe(self, model: ServedModel, request: GetModelRequest) -> Model:
        description = Model()
        description.CopyFrom(model.description)
        if model.engine:
            state = self._shared.gate.state
            description.weights_version, description.pause_reason = (
                state.version,
                state.pause_reason,
            )
            description.engine_info.is_asleep = bool(state.asleep)
        if request.return_tokenizer_config:
            description.tokenizer.config = model.tokenizer_config
        if request.model in self.adapters:
            description.name, description.parent = request.model, model.facts.name
            del description.other_names[:]
        return description

    async def _unary(
        self,
        method: str,
        request: Any,
        caller: Caller,
        work: Callable[[ServedModel, Any], _Response],
    ) -> _Response:
        with self._open(method, caller):
            model = self._model_for(caller, request, method in self._keyless)
            task = partial(work, model, request)
            return await self._preparer.tokenize(model, request, caller.memory, task)

    async def _pool(
        self,
        method: str,
        kind: Callable[[ServedModel, Any], PoolingPlan[Response]],
        request: Request,
        caller: Caller,
    ) -> Response:
        with self._open(method, caller) as call:
            call.uses_engine = True
            plan = kind(self._model_for(caller, request), request)
            plan.routing, plan.priority = caller.routing(), caller.priority(request.priority)
            size = caller.memory.size_of(request)
            return await pool(plan, size, call, self._shared, self._preparer.threads)

    async def _transcribe(
        self, method: str, request: TranscribeRequest, caller: Caller, send: Send
    ) -> None:
        with self._open(method, caller) as call:
            call.uses_engine = True
            plan = SpeechPlan(self._model_for(caller, request), request)
            plan.routing, plan.priority = caller.routing(), caller.priority(request.priority)
            await transcribe(plan, send, call, self._shared, self._preparer.threads)

    async def _generate(
        self,
        method: str,
        plan_kind: Callable[[ServedModel, Any, Adapter | None], _Plan],
        encoder_kind: Callable[[_Plan, bool], Encoder[Chunk]],
        request: ChatRequest | CompletionRequest,
        caller: Caller,
        sink: Sink[Chunk],
    ) -> None:
        with self._open(method, caller) as call:
            call.uses_engine = True
            if caller.on_generation:
                caller.on_generation()
            transfer = None
            if request.kv_transfer_params and self.model:  # From here on, a refusal declines it.
                self.authorize(caller)
                transfer = KvTransfer(self.model, request.kv_transfer_params, caller.request_id)
            try:
                if transfer:
                    transfer.routing = caller.routing()
                model = self._model_for(caller, request)
                with self.adapters.using(request.model) as adapter:
                    plan = plan_kind(model, request, adapter)
                    plan.routing, plan.transfer = caller.routing(), transfer
                    request.priority = caller.priority(request.priority)
                    encoder = encoder_kind(plan, sink.reads_every_usage)
                    await self._generations.generate(plan, encoder, sink, call)
            finally:
                if transfer:
                    transfer.decline_if_unused()
