"""A client for the gRPC service of `vllm-rs`, whose wheel has no protos and no reflection.

The service has no chat RPC, so the last message is sent as a bare prompt.
"""

from typing import Any

import grpc
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessages

from benchmarks.clients import Messages, Result, Tools

# Only the fields that the benchmark uses, with the numbers that vLLM gives them.
_FIELDS = """
name: "rust.proto"
message_type {
  name: "Request"
  field { name: "model" number: 2 type: TYPE_STRING }
  field { name: "text" number: 3 type: TYPE_STRING }
  field { name: "temperature" number: 5 type: TYPE_FLOAT }
  field { name: "stopping" number: 8 type_name: "Stopping" }
}
message_type {
  name: "Stopping"
  field { name: "max_new_tokens" number: 1 type: TYPE_UINT32 }
  field { name: "ignore_eos" number: 6 type: TYPE_BOOL }
}
message_type {
  name: "Response"
  field { name: "outputs" number: 2 type_name: "Outputs" }
}
message_type {
  name: "Outputs"
  field { name: "text" number: 2 type: TYPE_STRING }
  field { name: "num_tokens" number: 3 type: TYPE_UINT32 }
}
"""
_TYPES: dict[str, Any] = GetMessages([text_format.Parse(_FIELDS, FileDescriptorProto())])


class RustGrpcClient:
    def __init__(self, target: str, model: str) -> None:
        self._model = model
        self._channel = grpc.aio.insecure_channel(target)
        self._call: Any = self._channel.unary_stream(
            "/vllm.Inference/GenerateStream", None, _TYPES["Response"].FromString
        )

    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> bytes:
        stopping = {"max_new_tokens": max_tokens, "ignore_eos": True}
        request = _TYPES["Request"](
            model=self._model, text=messages[-1]["content"], temperature=0, stopping=stopping
        )
        return bytes(request.SerializeToString())

    async def stream(self, request: bytes) -> Result:
        result = Result()
        async for response in self._call(request):
            result.add(response.outputs.text)
            result.tokens += response.outputs.num_tokens
        return result

    async def close(self) -> None:
        await self._channel.close()
