"""The quick reader of messages gives what the general one gives."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.examples import assistant, call, mutate, result, user
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.wire.messages import read_message
from tokenwire_server.gateway.openai.usual_messages import add_if_usual

USUAL = [
    user("Hi") | {"name": "Ann"},
    assistant(None, call("pay", {"zone": "a"}), refusal=None),
    assistant("Yes", reasoning="Hm", reasoning_content="Well"),
    result("paid"),
]


@settings(max_examples=500)
@given(st.sampled_from(USUAL), st.data())
def test_a_usual_message_is_read_as_any_other_is(message, data):
    assert add_if_usual(ChatRequest(), message)
    changed = mutate(message, data, st.sampled_from([None, "", "x", 1, True, [], {}, ["x"]]))
    if add_if_usual(request := ChatRequest(), changed):
        assert list(request.messages) == [read_message(changed, "message")]
    else:
        assert not request.messages
