"""A step that is read as it arrives gives what it would have given after a wait in the outbox."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.examples import NOTE
from tests.support.server import HI, assert_idle, events
from tokenwire import InternalError
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.generation.scheduler import ChunkScheduler

CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "naïve 🦜 words"}}\n</tool_call>'
REPLY = f"<think>\nA 🦜, a < and so on.\n</think>\n\nSee <tool here, one by one.\n{CALL}"


def test_any_mix_of_both_ways_gives_the_reply(server):
    ids = server.say(REPLY)

    @given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1))
    def check(steps):
        server.engine.script, rest = [], ids
        for size, waits in steps * len(ids):
            if step := rest[:size]:
                server.engine.script.append((step,) if waits else step)
            rest = rest[size:]
        chunks = events(server.post(tools=[NOTE], stream=True))[:-1]
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert "".join(delta.get("reasoning", "") for delta in deltas) == "A 🦜, a < and so on."
        assert (
            "".join(delta.get("content", "") for delta in deltas) == "See <tool here, one by one."
        )
        assert "".join(call["arguments"] for call in calls) == '{"text": "naïve 🦜 words"}'

    check()


def test_the_middle_of_a_reply_is_not_scheduled_and_is_still_counted(server):
    server.engine.pace, enqueue = 0, ChunkScheduler.enqueue
    with patch.object(ChunkScheduler, "enqueue", autospec=True, side_effect=enqueue) as spy:
        assert server.client.chat(HI, max_tokens=100).text == " 1" * 100
    assert spy.call_count < 10
    assert server.metric("tokenwire_inter_token_seconds_count") == 99


def test_a_failure_there_ends_only_its_call(server):
    feed = Choice.feed_middle

    def fail_late(choice, ids):
        return feed(choice, ids) if choice.generated < 10 else 1 / 0

    with patch.object(Choice, "feed_middle", fail_late), pytest.raises(InternalError):
        server.client.chat(HI, max_tokens=100)
    assert_idle(server)
    assert server.client.chat(HI, max_tokens=20).usage.completion_tokens == 20
