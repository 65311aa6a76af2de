"""ChatMany through the generated stubs, as a caller in any language would use it."""

import queue
import time
from collections import defaultdict
from contextlib import closing

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.processes import wait_for
from tests.support import files
from tests.support.examples import NOTE
from tests.support.scripted import HANG
from tests.support.server import HI, Server, assert_idle, load, run
from tokenwire import InternalError
from tokenwire.v1.chat_pb2 import ChatCall, ChatManyRequest, ChatManyResponse
from tokenwire.wire.fields import Fields
from tokenwire.wire.fold import fold_chat
from tokenwire.wire.requests import chat_request
from tokenwire.wire.status import from_rpc_error
from tokenwire_server.intake.memory.budget import Budget

FOR_EVER = 8000  # Tokens.


def call(call_id, fields=None, **options):
    request = chat_request(Fields({"messages": HI, "max_tokens": 3, **options}))
    return ChatCall(id=call_id, request=request, **fields or {})


class Stream:
    """It has gRPC's default limit of 4 MiB on a message."""

    def __init__(self, server, metadata=()):
        self._channel, self._unsent = grpc.insecure_channel(server.target), queue.SimpleQueue()
        method = self._channel.stream_stream(
            "/tokenwire.v1.ChatService/ChatMany", None, ChatManyResponse.FromString
        )
        self.rpc = method(iter(self._unsent.get, None), metadata=metadata, timeout=60)
        self.events, self.messages = defaultdict(list), []

    def send(self, *calls, cancel=(), raw=b""):
        self._unsent.put(ChatManyRequest(calls=calls, cancel=cancel).SerializeToString() + raw)

    def last_event(self, call_id):
        while not (self.events[call_id] and self.events[call_id][-1].is_last):
            self._note(next(self.rpc))
        return self.events[call_id][-1]

    def finish(self):
        self._unsent.put(None)
        for message in self.rpc:
            self._note(message)
        return self.events

    def close(self):
        self._unsent.put(None)
        self._channel.close()

    def _note(self, message):
        self.messages.append(message)
        for event in message.events:
            self.events[event.id].append(event)


@pytest.fixture
def connect():
    streams = []
    yield lambda *arguments: streams.append(Stream(*arguments)) or streams[-1]
    for stream in streams:
        stream.close()


@pytest.fixture(scope="module", params=[None, 3], ids=["no limit", "full queue"])
def scripted(request):
    """The seed of a choice says which reply it gets."""
    with closing(Server(load(files.qwen_folder()), max_sequences=request.param)) as server:
        texts = [
            "One, two. Three 🦩!",
            "<think>\nHm, é.\n</think>\n\nSo.",
            'Now<tool_call>\n{"name": "note", "arguments": {"s": "a b"}}\n</tool_call>',
        ]
        scripts = [[[i] for i in (*server.ids(text), server.eos)] for text in texts]
        scripts.append([*scripts[0][:2], InternalError("the engine failed on this request")])
        server.engine.script_for = lambda job: scripts[job.sampling.seed % len(scripts)]
        server.engine.waits_for_reader = False
        yield server


def comparable(response):
    response.ClearField("id")
    for choice in response.choices:
        for tool_call in choice.message.tool_calls:
            tool_call.ClearField("id")
    return response


def alone(server, sent):
    try:
        return comparable(fold_chat(server.client.stubs.chat.ChatStream(sent.request)))
    except grpc.RpcError as failure:
        error = from_rpc_error(failure)
        return failure.code().name, error.reason, error.field, error.problem, error.numbers


def shared(events):
    *others, last = events
    assert last.is_last
    assert last.request_id
    assert not any(event.is_last or event.HasField("error") for event in others)
    if last.HasField("error"):
        error = last.error
        return error.status, error.reason, error.field, error.problem, dict(error.numbers)
    is_whole = last.HasField("response")
    return comparable(last.response if is_whole else fold_chat(event.chunk for event in events))


OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 3), "max_tokens": st.sampled_from([1, 4, 100, 100, 9000, -1])},
    optional={
        "n": st.just(2),
        "tools": st.just([NOTE]),
        "stop": st.just("."),
        "logprobs": st.just(True),
        "return_token_ids": st.just(True),
        "stream_interval": st.just(3),
        "model": st.sampled_from(["test", "other"]),
    },
)
# Each call, whether it is whole, whether a message ends with it, and a call to cancel there.
PLANS = st.lists(
    st.tuples(OPTIONS, st.booleans(), st.booleans(), st.none() | st.integers(0, 12)), max_size=12
)


@given(PLANS)
def test_any_mix_gives_each_call_what_it_would_get_alone(scripted, plan):
    calls, cancelled, unsent = [], set(), []
    with closing(Stream(scripted)) as stream:
        for options, is_whole, ends_message, cancel in plan:
            calls.append(call(len(calls), {"whole_reply": is_whole}, **options))
            unsent.append(calls[-1])
            if ends_message:
                cancel = [] if cancel is None else [cancel]
                cancelled.update(call_id for call_id in cancel if call_id < len(calls))
                stream.send(*unsent, cancel=cancel)
                unsent = []
                time.sleep(0.001)
        stream.send(*unsent)
        events = stream.finish()
    assert sorted(events) == list(range(len(calls)))
    for sent in calls:
        if (got := shared(events[sent.id])) != alone(scripted, sent):
            assert sent.id in cancelled
            assert got[0] == "CANCELLED"
    wait_for(
        lambda: not (scripted.service.budget.used or scripted.service.admission.open.total), "rest"
    )


def test_the_tokens_of_a_step_share_a_message(server, connect):
    stream = connect(server)
    stream.send(*(call(n, max_tokens=20) for n in range(100)))
    chunks = sum(map(len, stream.finish().values()))
    assert len(stream.messages) < chunks / 4
    assert stream.messages[0].worker_id
    assert server.metric("tokenwire_calls_total", method="ChatStream", status="OK") == 100


def test_a_cancellation_passes_the_calls_that_wait(start, connect):
    server = start(max_sequences=1)
    stream = connect(server)
    stream.send(*(call(n, max_tokens=FOR_EVER) for n in range(20_000)))
    wait_for(lambda: server.metric("tokenwire_sequences") == 20_000, "all to be counted")
    assert server.metric("tokenwire_active_calls") < 2000
    stream.send(call(-1, {"fail_when_full": True}), cancel=[0, 19_999])
    assert stream.last_event(-1).error.retry_after == 1
    assert {stream.last_event(n).error.status for n in (0, 19_999)} == {"CANCELLED"}
    wait_for(lambda: len(server.engine.jobs) == 2, "the next call to start")
    stream.close()
    assert_idle(server)
    assert server.metric("tokenwire_calls_total", status="CANCELLED") == 20_000


def test_a_full_queue_stops_the_reading_and_leaves_room_for_other_callers(start, connect):
    server = start(budget=Budget(16 << 20))
    server.engine.script = [HANG]
    stream, padded = connect(server), [{"role": "user", "content": "Hi", "name": "a" * 3000}]
    for first in range(0, 5000, 100):
        stream.send(*(call(n, messages=padded) for n in range(first, first + 100)))
    time.sleep(2)
    assert 100 < server.metric("tokenwire_sequences") < 1500
    server.engine.script = None
    assert server.client.count("the") == 1
    stream.rpc.cancel()
    assert_idle(server)
    assert server.metric("tokenwire_calls_total", status="RESOURCE_EXHAUSTED") == 0


def test_a_drain_hands_back_what_has_not_started_and_finishes_the_rest(start, connect):
    server = start(max_sequences=2)
    stream = connect(server)
    stream.send(*(call(n, max_tokens=100) for n in range(1500)))
    wait_for(lambda: server.metric("tokenwire_sequences") == 1500, "all to be counted")
    run(server.service.lifecycle.drain(0, 30))
    stream.send(call(1500))
    ends = [events[-1] for _, events in sorted(stream.finish().items())]
    assert any(message.is_closing for message in stream.messages)
    finished = len(server.engine.jobs)
    assert [end.chunk.usage.completion_tokens for end in ends[:finished]] == [100] * finished
    assert [end.error.not_started for end in ends[finished:]] == [True] * (1501 - finished)
    with pytest.raises(grpc.RpcError, match="shutting down"):
        connect(server).finish()


def test_a_bad_call_harms_no_other(server, connect):
    stream = connect(server)
    malformed = ChatManyRequest(calls=[call(2, model="abc")]).SerializeToString()
    stream.send(
        call(1, {"request_id": "mine"}, max_tokens=50),
        call(1),
        call(3, {"timeout": float("nan")}),
        call(4, {"timeout": 0.05, "request_id": "a\nb"}, max_tokens=FOR_EVER),
        ChatCall(id=5),
        cancel=[99],
        raw=malformed.replace(b"abc", b"a\xffc"),
    )
    events = stream.finish()
    assert (events[1][0].error.field, events[1][0].is_last) == ("id", False)
    assert (events[1][-1].chunk.usage.completion_tokens, events[1][-1].request_id) == (50, "mine")
    assert "not UTF-8" in events[2][0].error.problem
    assert [events[n][0].error.field for n in (3, 5)] == ["timeout", "messages"]
    assert events[4][-1].error.status == "DEADLINE_EXCEEDED"
    assert events[4][-1].request_id.isalnum()
    assert_idle(server)


def test_a_message_that_cannot_be_read_lets_the_open_calls_finish(server, connect):
    stream = connect(server)
    stream.send(call(1, max_tokens=30))
    stream.send(raw=b"\xff")
    with pytest.raises(grpc.RpcError, match="not a valid ChatManyRequest"):
        stream.finish()
    assert stream.events[1][-1].chunk.usage.completion_tokens == 30


def test_large_replies_do_not_add_up_past_a_clients_limit(server, connect):
    server.engine.tokens_per_step = 500
    stream, options = connect(server), {"max_tokens": 500, "logprobs": True, "top_logprobs": 20}
    stream.send(*(call(n, {"whole_reply": True}, **options) for n in range(24)))
    assert all(events[0].response.choices for events in stream.finish().values())
    assert sum(message.ByteSize() for message in stream.messages) > 4 << 20


def test_a_stream_that_is_not_read_loses_its_calls_and_frees_their_memory(start, connect):
    server = start(client_timeout=0.5)
    server.engine.tokens_per_step, server.engine.waits_for_reader = 100, False
    options = {"max_tokens": FOR_EVER, "logprobs": True, "top_logprobs": 20}
    connect(server).send(*(call(n, **options) for n in range(8)))
    wait_for(lambda: server.service.metrics.calls["ChatStream", "ABORTED"] == 8, "the cut", 30)
    assert server.service.budget.used < 1 << 20


def test_the_stream_needs_the_key(start, connect):
    server = start(api_keys=["sesame"])
    with pytest.raises(grpc.RpcError) as caught:
        connect(server).finish()
    assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
    (stream := connect(server, [("authorization", "Bearer sesame")])).send(call(1))
    assert stream.last_event(1).chunk.usage.completion_tokens == 3
