"""Bad input, over both transports."""

import math

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.support import bad_input, files
from tests.support.examples import PING, user
from tests.support.server import COMPLETIONS, HI
from tokenwire import (
    Client,
    InvalidRequestError,
    ModelNotFoundError,
    TooLargeError,
)
from tokenwire.v1.chat_pb2 import ChatRequest


@pytest.mark.parametrize("name", bad_input.CASES)
def test_a_bad_request_names_its_field_and_never_reaches_the_engine(server, name):
    path, options, field, rest_field = bad_input.CASES[name]
    with pytest.raises(InvalidRequestError) as caught:
        bad_input.send(server.client, path, options)
    assert caught.value.field == field
    assert len(str(caught.value)) < 1100
    response = server.post(path, stream=True, **options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, rest_field)
    assert response.json()["error"]["message"].startswith(f"{rest_field}: ")
    assert server.engine.jobs == []
    assert server.metric("tokenwire_sequences") == 0


def test_a_status_has_standard_details(server):
    with pytest.raises(grpc.RpcError) as caught:
        server.client.stubs.chat.Chat(ChatRequest(messages=HI, sampling={"top_k": -7}))
    status = rpc_status.from_call(caught.value)
    info, request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info)
    assert status.details[1].Unpack(request)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert (info.reason, info.metadata["value"]) == ("INVALID_REQUEST", "-7")
    assert request.field_violations[0].field == "sampling.top_k"


def test_what_only_grpc_can_send_is_refused_too(server):
    with pytest.raises(InvalidRequestError, match=r"sampling.temperature"):
        server.client.chat(HI, temperature=math.nan)
    raw = server.client.channel.unary_unary("/tokenwire.v1.TokenizerService/Tokenize")
    with pytest.raises(grpc.RpcError, match="not UTF-8") as caught:
        raw(b"\x12\x01\xe9")
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(grpc.RpcError, match="only text and image parts"):
        server.client.stubs.chat.Chat(ChatRequest(messages=[{"role": "user", "parts": [{}]}]))


def test_another_models_name_is_not_found(server):
    with Client(server.target, model="gpt-9") as client, pytest.raises(ModelNotFoundError):
        client.chat(HI)
    response = server.post(model="gpt-9")
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")


def test_a_prompt_one_token_too_long_is_a_400_before_any_stream(start):
    server = start(context_length=32)
    for _ in range(10):
        response = server.post(COMPLETIONS, prompt=[5] * 32, max_tokens=1, stream=True)
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"
    assert server.post(COMPLETIONS, prompt=[5] * 31, max_tokens=1).status_code == 200


def test_tools_are_refused_by_a_template_that_would_drop_them(start):
    server = start(files.folder_for_template(files.trl_templates()["smollm2"]))
    assert "does not show tools" in server.post(tools=[PING]).json()["error"]["message"]


def test_large_messages_pass_and_too_large_is_not_overloaded(start):
    server = start(context_length=20_000)
    assert server.client.count(" the" * (5 << 18)) == 5 << 18
    server.engine.script = [[5] * 16_000]
    reply = server.client.chat(HI, max_tokens=16_000, logprobs=True, top_logprobs=20)
    assert reply.response.ByteSize() > 4 << 20
    too_large = [user("x" * (33 << 20))]
    with pytest.raises(TooLargeError):
        server.client.chat(too_large)
    assert server.post(messages=too_large).status_code == 413


def test_tokenize_chat_blames_the_flag_that_turned_chat_off(start):
    with pytest.raises(InvalidRequestError, match="--endpoint-types leaves out chat"):
        start(endpoint_types="completions").client.tokenize_chat(HI)


def test_a_model_without_a_template_names_both_ways_to_get_chat(start):
    with pytest.raises(InvalidRequestError, match=r"--chat-template.*--use-vllm-tokenizer"):
        start(files.hub_files(files.GPT2)).client.chat(HI)
