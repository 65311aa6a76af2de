"""What the gateway calls: the service in the same process, or a server through `remote`."""

from typing import Protocol

from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.audio_pb2 import TranscribeRequest, TranscribeResponse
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
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.keys import Team
from tokenwire_server.service.admin.rpcs import Admin
from tokenwire_server.service.audio.run import Send
from tokenwire_server.service.reply_parts import Sink


class Backend(Protocol):
    @property
    def admin(self) -> Admin: ...

    def authorize(self, caller: Caller) -> None:
        """Refuses a wrong key before its body is read, if the keys are known here."""

    def authorize_admin(self, caller: Caller) -> None:
        """The same for the admin key."""

    async def confirm_key(self, caller: Caller) -> None:
        """Refuses a wrong key in any case, for a route that makes no call which would."""

    async def team_of(self, caller: Caller) -> Team:
        """The same, and it says whose key it is."""

    async def confirm_uploader(self, caller: Caller, needs_admin_key: bool) -> None:
        """Refuses a wrong key in any case, before a body that is still arriving is kept."""

    async def open_generations(self) -> int: ...
    async def exposition(self, must_be_fresh: bool) -> bytes:
        """The text of /metrics."""

    def load_metrics(self) -> dict[str, float]:
        """For a balancer's header. Empty if they are not known here."""

    async def health(self) -> tuple[bool, bool]: ...
    async def get_model(self, request: GetModelRequest, caller: Caller) -> Model: ...
    async def list_models(
        self, request: ListModelsRequest, caller: Caller
    ) -> ListModelsResponse: ...
    async def embed(self, request: EmbedRequest, caller: Caller) -> EmbedResponse: ...
    async def rerank(self, request: RerankRequest, caller: Caller) -> RerankResponse: ...
    async def classify(self, request: ClassifyRequest, caller: Caller) -> ClassifyResponse: ...
    async def transcribe(
        self, request: TranscribeRequest, caller: Caller
    ) -> TranscribeResponse: ...
    async def transcribe_stream(
        self, request: TranscribeRequest, caller: Caller, send: Send
    ) -> None: ...
    async def tokenize(
        self, request: pb.TokenizeRequest, caller: Caller
    ) -> pb.TokenizeResponse: ...
    async def tokenize_chat(
        self, request: pb.TokenizeChatRequest, caller: Caller
    ) -> pb.TokenizeChatResponse: ...
    async def render_chat(self, request: ChatRequest, caller: Caller) -> pb.RenderResponse: ...
    async def render_completion(
        self, request: CompletionRequest, caller: Caller
    ) -> pb.RenderResponse: ...
    async def detokenize(
        self, request: pb.DetokenizeRequest, caller: Caller
    ) -> pb.DetokenizeResponse: ...
    async def chat(self, request: ChatRequest, caller: Caller) -> ChatResponse: ...
    async def chat_stream(
        self, request: ChatRequest, caller: Caller, sink: Sink[ChatChunk]
    ) -> None: ...
    async def complete(self, request: CompletionRequest, caller: Caller) -> CompletionResponse: ...
    async def complete_stream(
        self, request: CompletionRequest, caller: Caller, sink: Sink[CompletionChunk]
    ) -> None: ...
