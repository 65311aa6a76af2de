"""Both clients. These also run with the lowest grpcio and protobuf that the package declares."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
from pydantic import BaseModel

import tokenwire
from harness.processes import free_port, wait_for
from tests.support.examples import NOTE, result, user
from tests.support.server import HI, run
from tokenwire import AsyncClient, Client
from tokenwire.v1.conversation_pb2 import Message
from tokenwire.v1.tokenizer_pb2 import TokenizeRequest


class City(BaseModel):
    name: str


class Blocking:
    """An AsyncClient with Client's calling convention, so that one test serves both."""

    def __init__(self, *arguments, **options):
        async def connect():
            return AsyncClient(*arguments, **options)

        self._client = run(connect())

    def __getattr__(self, name):
        return lambda *arguments, **options: run(getattr(self._client, name)(*arguments, **options))


@pytest.fixture(
    params=[Client, Blocking, partial(Blocking, multiplex=True)], ids=["sync", "async", "shared"]
)
def connect(request):
    clients = []

    def connect(*arguments, **options):
        clients.append(request.param(*arguments, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


def test_the_two_clients_have_the_same_methods():
    def methods(kind):
        public = [name for name in vars(kind) if not name.startswith("_")]
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in public}

    assert methods(Client) == methods(AsyncClient)


def test_importing_the_client_loads_no_server_library():
    code = "import sys, tokenwire; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in loaded
    assert not {"torch", "tokenizers", "uvicorn", "pydantic", "tokenwire_server"} & set(loaded)


def test_one_call_for_each_job(server, connect):
    llm, ids = connect(server.target), server.say("the end")
    assert llm.chat([Message(role="user", content="Hi")]).text == "the end"
    assert llm.complete("Hi", return_token_ids=True).token_ids == ids
    assert llm.tokenize("the end").token_ids == ids[:-1]
    assert llm.detokenize(ids[:-1]) == "the end"
    assert (llm.count("the end"), llm.truncate("the end", 1)) == (2, "the")
    assert llm.get_model().name == "test"


def test_a_reply_goes_straight_into_the_history(server, connect):
    llm = connect(server.target)
    server.say('<tool_call>\n{"name": "note", "arguments": {"s": "a"}}\n</tool_call>')
    reply = llm.chat(HI, tools=[NOTE])
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("tool_calls", '{"s": "a"}')
    prompt = llm.tokenize_chat([*HI, reply, result("ok", reply.tool_calls[0].id)])
    assert '{"name": "note", "arguments": {"s": "a"}}' in llm.detokenize(prompt.token_ids)


def test_parse_takes_a_model_or_a_schema(server, connect):
    llm = connect(server.target)
    server.say('{"name": "Lyon"}')
    assert llm.parse(HI, City).parsed == City(name="Lyon")
    assert '"additionalProperties": false' in server.engine.jobs[-1].sampling.grammar
    assert llm.parse(HI, City.model_json_schema()).parsed == {"name": "Lyon"}
    with pytest.raises(tokenwire.ParseError, match="cut off after 2 tokens"):
        llm.parse(HI, City, max_tokens=2)


def test_errors_carry_the_field_and_the_numbers(server, connect):
    with pytest.raises(tokenwire.ContextLengthError) as caught:
        connect(server.target).complete([5] * 9000)
    assert caught.value.field == "prompts[0]"
    assert caught.value.numbers == {"prompt_tokens": 9000, "context_length": 8192}


def test_mistakes_in_the_arguments_are_found_before_sending(connect):
    llm = connect(f"127.0.0.1:{free_port()}", max_retries=0)
    with pytest.raises(TypeError, match="temprature"):
        llm.chat(HI, temprature=0)
    with pytest.raises(tokenwire.InvalidRequestError, match=r"messages\[0\].content.*surrogate"):
        llm.chat([user("\ud83e")])
    with pytest.raises(tokenwire.UnavailableError, match=r"127.0.0.1:\d+ is unavailable"):
        llm.chat(HI)
    with pytest.raises(ValueError, match="connections must be 1 or more, not 0"):
        connect("localhost:1", connections=0)


def test_a_call_is_retried_before_any_output(server, connect):
    server.engine.script = [tokenwire.UnavailableError("paused")]
    with pytest.raises(tokenwire.UnavailableError, match="paused"):
        connect(server.target, max_retries=1).chat(HI)
    assert len(server.engine.jobs) == 2
    with Client(server.target, max_retries=1) as llm, pytest.raises(tokenwire.UnavailableError):
        llm.chat_stream(HI).reply()
    assert len(server.engine.jobs) == 4


def test_an_overloaded_server_is_tried_again_after_its_delay(start, connect):
    server = start(max_sequences=1)
    with server.client.chat_stream(HI, max_tokens=80):
        server.wait_until_busy()
        assert connect(server.target).chat(HI, max_tokens=1).finish_reason == "length"
    assert server.metric("tokenwire_calls_total", status="RESOURCE_EXHAUSTED") >= 1


def test_the_key_goes_with_every_call_and_with_the_raw_stubs(start, connect):
    server = start(api_keys=["sesame"])
    assert connect(server.target, api_key="sesame").count("the") == 1
    with pytest.raises(tokenwire.AuthenticationError):
        connect(server.target, api_key="wrong").count("the")
    with Client(server.target, api_key="sesame", metadata={"X-Request-Id": "mine"}) as llm:
        request = TokenizeRequest(texts=["the"])
        _, rpc = llm.stubs.tokenizer.Tokenize.with_call(request, metadata=llm.metadata)
    assert ("x-request-id", "mine") in rpc.trailing_metadata()


def test_a_stream_gives_deltas_and_the_same_reply_as_a_unary_call(server):
    server.say("<think>so</think>the end")
    options = {"n": 2, "logprobs": True, "return_token_ids": True}

    async def read():
        async with AsyncClient(server.target) as llm, llm.chat_stream(HI, **options) as stream:
            return [chunk.text async for chunk in stream if not chunk.index], await stream.reply()

    stream = server.client.chat_stream(HI, **options)
    blocking = [chunk.text for chunk in stream if not chunk.index], stream.reply()
    whole = server.client.chat(HI, **options).response
    for texts, reply in (blocking, run(read())):
        assert list(filter(None, texts)) == ["the", " end"]
        assert (reply.response.choices, reply.usage) == (whole.choices, whole.usage)


def test_breaking_out_of_a_stream_cancels_the_call(server):
    for _ in server.client.chat_stream(HI):
        break
    wait_for(lambda: not server.engine.active_jobs, "the abort", seconds=5)

    async def leave(llm):
        async for _ in llm.chat_stream(HI):
            break

    llm = Blocking(server.target)
    run(leave(llm._client))
    wait_for(lambda: not server.engine.active_jobs, "the abort", seconds=5)
    assert len(server.engine.jobs) == 2
    llm.close()


def test_closing_a_stream_ends_its_loop_and_leaves_no_reply(server):
    stream = server.client.chat_stream(HI)
    for _ in stream:
        stream.close()
    with pytest.raises(RuntimeError, match="left before its end"):
        stream.reply()

    async def leave(by_closing):
        async with AsyncClient(server.target) as llm, llm.chat_stream(HI) as stream:
            async for _ in stream:
                if not by_closing:
                    break
                stream.close()
            await stream.reply()

    for by_closing in (True, False):
        with pytest.raises(RuntimeError, match="left before its end"):
            run(leave(by_closing))


@pytest.mark.parametrize("code", [code for code in grpc.StatusCode if code.name != "OK"], ids=str)
def test_any_status_from_a_proxy_is_a_typed_error_with_its_cause(connect, code):
    def refuse(request, context):
        context.abort(code, "said the proxy")

    methods = {
        "Chat": grpc.unary_unary_rpc_method_handler(refuse),
        "ChatMany": grpc.stream_stream_rpc_method_handler(refuse),
    }
    handler = grpc.method_handlers_generic_handler("tokenwire.v1.ChatService", methods)
    proxy = grpc.server(ThreadPoolExecutor(1), [handler])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    with pytest.raises(tokenwire.TokenwireError, match="said the proxy") as caught:
        connect(f"127.0.0.1:{port}", max_retries=0).chat(HI)
    proxy.stop(0)
    assert type(caught.value) is not tokenwire.TokenwireError
    assert caught.value.__cause__.code() is code


def test_a_call_whose_client_is_closed_is_not_tried_again(server):
    with ThreadPoolExecutor() as pool:
        with Client(server.target) as llm:
            call = pool.submit(llm.chat, HI)
            server.wait_until_busy()
        with pytest.raises(tokenwire.AbortedError, match="cancelled by this client"):
            call.result()
