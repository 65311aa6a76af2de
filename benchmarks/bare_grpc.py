"""A server that only streams ready-made chunks at the paced core's rate: grpc.aio's own cost."""

import asyncio
import itertools
import sys
from typing import Any

import grpc
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.paced_core import REPLY
from harness.processes import SMOLLM2
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.rpc import loop

_STEP_SECONDS = 0.02


def _chunks() -> list[bytes]:
    """One for each token of the reply; empty where the token completes no character."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    stream = DecodeStream()
    texts = (stream.step(tokenizer, token_id) for token_id in tokenizer.encode(REPLY).ids)
    return [ChatChunk(text=text).SerializeToString() for text in texts]


async def serve(target: str) -> None:
    chunks, step = _chunks(), asyncio.Event()

    async def chat_stream(request: ChatRequest, context: Any) -> None:
        tokens = request.sampling.max_tokens
        for chunk in itertools.islice(itertools.cycle(chunks), tokens):
            await step.wait()
            if chunk:
                await context.write(chunk)
        await context.write(ChatChunk(usage=Usage(completion_tokens=tokens)).SerializeToString())

    method: Any = grpc.unary_stream_rpc_method_handler(chat_stream, ChatRequest.FromString)
    service = grpc.method_handlers_generic_handler(
        "tokenwire.v1.ChatService", {"ChatStream": method}
    )
    server = grpc.aio.server(handlers=[service], options=[("grpc.enable_channelz", 0)])
    server.add_insecure_port(target)
    await server.start()
    print("ready", flush=True)
    clock = asyncio.get_running_loop().time
    while True:
        await asyncio.sleep(_STEP_SECONDS - clock() % _STEP_SECONDS)
        step.set()
        step.clear()


if __name__ == "__main__":
    loop.run(serve(sys.argv[1]))
