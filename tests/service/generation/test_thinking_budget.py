"""A thinking budget through each API, and beside limits, pauses and callers that leave."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_for
from tests.support import files
from tests.support.prompts import spelled
from tests.support.scripted import HANG
from tests.support.server import COMPLETIONS, HI, MESSAGES, assert_idle
from tokenwire import Admin, InternalError, InvalidRequestError


def think_for_ever(server, then=None):
    """Scripts a thought without end, and an answer once the prompt has closed it."""

    def script(job):
        if spelled(server.model, job.prompt.ids).endswith("</think>\n\n"):
            return then or [[i] for i in (*server.ids("Done."), server.eos)]
        return [[i] for i in server.ids("<think>\n" + " 1" * 200)]

    server.engine.script_for = script


def test_each_api_gets_a_short_thought_and_the_answer(server):
    think_for_ever(server)
    replies = server.client.chat(HI, thinking_token_budget=5, n=2)
    assert [(each.reasoning, each.text) for each in replies.choices] == [(" 1 1 1", "Done.")] * 2
    assert replies.usage.reasoning_tokens == 10
    message = server.post(thinking_token_budget=5).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" 1 1 1", "Done.")
    thinking = {"type": "enabled", "budget_tokens": 5}
    response = server.post(MESSAGES, messages=HI, max_tokens=99, thinking=thinking)
    thought, text = response.json()["content"]
    assert (thought["thinking"], text["text"]) == (" 1 1 1", "Done.")
    assert "x-tokenwire-ignored" not in response.headers
    assert_idle(server)


def test_every_id_has_a_score(server):
    think_for_ever(server)
    reply = server.client.chat(HI, thinking_token_budget=5, logprobs=True, return_token_ids=True)
    assert spelled(server.model, reply.token_ids) == "<think>\n 1 1 1</think>\n\nDone.<|im_end|>"
    assert [score.token_id for score in reply.logprobs] == list(reply.token_ids)
    assert [score.logprob for score in reply.logprobs][4:6] == [-0.5, 0]
    assert reply.usage.completion_tokens == len(reply.token_ids)


@pytest.mark.parametrize("max_tokens", range(4, 10))
def test_max_tokens_holds_across_the_cut(server, max_tokens):
    think_for_ever(server)
    reply = server.client.chat(HI, thinking_token_budget=5, max_tokens=max_tokens)
    assert (reply.usage.completion_tokens, reply.finish_reason) == (max_tokens, "length")
    assert all(job.sampling.max_tokens > 0 for job in server.engine.jobs)


def test_the_second_job_ends_with_its_call(server):
    think_for_ever(server, then=[HANG])
    with server.client.chat_stream(HI, thinking_token_budget=5):
        wait_for(lambda: len(server.engine.jobs) == 2, "the second job")
    assert_idle(server)
    think_for_ever(server, then=[InternalError("it failed")])
    with pytest.raises(InternalError, match="it failed"):
        server.client.chat(HI, thinking_token_budget=5)
    assert_idle(server)


def test_a_pause_that_waits_for_calls_lets_them_reach_their_answers(start):
    server = start(admin_keys=["root"])
    think_for_ever(server)
    server.engine.script_pace = 0.01
    with ThreadPoolExecutor(1) as pool, Admin(server.target, api_key="root") as admin:
        reply = pool.submit(server.client.chat, HI, thinking_token_budget=60)
        server.wait_until_busy()
        admin.pause(mode="finish", timeout=10)
        assert reply.result(5).text == "Done."


def test_a_budget_is_checked_and_never_dropped_in_silence(start, server):
    with pytest.raises(InvalidRequestError, match="thinking_token_budget: must be from -1"):
        server.client.chat(HI, thinking_token_budget=-2)
    refusal = server.post(COMPLETIONS, prompt="Hi", thinking_token_budget=5)
    assert refusal.json()["error"]["param"] == "thinking_token_budget"
    plain = start(files.qwen_folder(), reasoning_parser="none")
    response = plain.post(thinking_token_budget=5, max_tokens=1)
    assert response.headers["x-tokenwire-ignored"] == "thinking_token_budget"
