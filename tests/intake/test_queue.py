"""Calls that must wait: for a place on the engine, for memory, or for a thread."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.burst import over_grpc, over_rest
from harness.processes import wait_for
from tests.support.commands import scripted_server
from tests.support.examples import user
from tests.support.scripted import HANG
from tests.support.server import HI, assert_idle, begun, run
from tokenwire import (
    DeadlineExceededError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
    _calls,
)
from tokenwire_server import work
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.intake.threads import Pool, Threads

MIB = 1 << 20


def chat_later(server, messages=HI, **options):
    return server.client.stubs.chat.Chat.future(_calls.chat(messages, options).request)


def fill_the_engine(server):
    """Returns the calls that have its 1,024 places, once they do."""
    server.engine.script, steps = [HANG], server.engine.steps_taken + 1024
    calls = [chat_later(server, n=n, max_tokens=1) for n in (1, 127, *[128] * 7)]
    # A job that has been submitted may not have read its script yet.
    wait_for(lambda: server.engine.steps_taken >= steps, "every job to hang")
    server.engine.script = None
    return calls


def wait_until_queued(server, count):
    wait_for(lambda: server.metric("tokenwire_unsubmitted_sequences") == count, "calls to queue")


def holding(budget, size):
    async def hold():
        (memory := CallMemory(budget)).request.raise_now(size)
        return memory

    return run(hold())


async def close(memory):
    memory.close()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_burst_far_past_the_engines_batch_is_answered_and_counted(workers):
    with scripted_server("--workers", workers, "--log-level", "warning", pace=0.5) as server:
        for burst in (over_grpc, over_rest):
            assert run(burst(server, 3000, max_tokens=2)) == {"OK": 3000}
        assert server.metric("tokenwire_calls_total", method="Chat", status="OK") == 6000
        assert_idle(server)


@pytest.mark.parametrize(("burst", "refusal"), [(over_grpc, "OverloadedError"), (over_rest, "429")])
def test_a_burst_that_the_memory_cannot_hold_is_refused_by_name(start, burst, refusal):
    server = start(budget=Budget(16 * MIB))
    server.engine.pace = 2
    outcomes = run(burst(server, 900, max_tokens=1))
    assert outcomes.keys() == {"OK", refusal}
    if burst is over_grpc:
        counted = server.metric("tokenwire_calls_total", status="RESOURCE_EXHAUSTED")
        assert counted == outcomes[refusal]
    assert_idle(server)


def test_the_queue_is_ordered_by_priority_and_then_by_arrival(server):
    running, waiting = fill_the_engine(server), []
    for seed, priority in enumerate([5, 0, -3, 0, -3]):
        waiting.append(chat_later(server, max_tokens=1, seed=seed, priority=priority))
        wait_until_queued(server, seed + 1)
    running[0].cancel()
    assert all(call.result(30) for call in waiting)
    assert [job.sampling.seed for job in server.engine.jobs[-5:]] == [2, 4, 1, 3, 0]


def test_a_call_with_many_choices_is_not_overtaken_and_one_that_leaves_frees_the_queue(server):
    running = fill_the_engine(server)
    wide = chat_later(server, n=2, max_tokens=1)
    wait_until_queued(server, 2)
    running[0].cancel()
    with pytest.raises(DeadlineExceededError):
        server.client.chat(HI, max_tokens=1, timeout=0.5)
    narrow = chat_later(server, max_tokens=1)
    wait_until_queued(server, 3)
    wide.cancel()
    assert narrow.result(30).usage.completion_tokens == 1
    for call in running:
        call.cancel()
    assert_idle(server)


def test_an_engine_with_a_large_batch_is_given_two(server):
    server.service._shared.admission.fit_to(1024)
    server.engine.script = [HANG]
    calls = [chat_later(server, n=128, max_tokens=1) for _ in range(17)]
    server.wait_until_busy(2048)
    wait_until_queued(server, 128)
    assert not any(call.done() for call in calls)


def test_calls_that_still_wait_at_the_end_of_a_drain_are_told_to_go_elsewhere(server):
    running = fill_the_engine(server)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.client.chat, HI)
        wait_until_queued(server, 1)
        run(server.service.lifecycle.drain(0, 0))
        with pytest.raises(UnavailableError, match="shutting down"):
            waiting.result()
    assert {call.code().name for call in running} == {"UNAVAILABLE"}


@pytest.mark.parametrize("limit", [{"max_tokens": 4000}, {}])
def test_long_replies_are_held_back_so_that_none_is_cut_off(start, limit):
    """Together they need three times the budget."""
    server = start(budget=Budget(16 * MIB))
    server.engine.script = [[5] * 400] * 9 + [[5] * 399, [server.eos]]
    server.engine.script_pace = 0.06
    calls = [chat_later(server, logprobs=True, **limit) for _ in range(32)]
    wait_for(lambda: server.metric("tokenwire_memory_waiting_calls"), "calls to be held back")
    assert {call.result(60).usage.completion_tokens for call in calls} == {4000}
    assert_idle(server)


def test_calls_that_wait_for_memory_hold_no_thread(start):
    server = start(budget=Budget(256 * MIB), context_length=10**6)
    other = holding(server.service.budget, 200 * MIB)
    large = [chat_later(server, [user("fog " * 250_000)], max_tokens=1) for _ in range(8)]
    wait_for(lambda: server.metric("tokenwire_memory_waiting_calls") == 8, "all to wait")
    assert server.client.count("fog " * 2000, timeout=10) > 2000
    assert not any(call.done() for call in large)
    run(close(other))
    assert all(call.result(60) for call in large)


def test_a_small_completion_runs_while_long_prompts_have_nearly_all_the_memory(start):
    server = start(budget=Budget(1024 * MIB))
    others = [holding(server.service.budget, size * MIB) for size in (896, 32, 32, 31)]
    assert server.client.complete("fog " * 2000, max_tokens=1, timeout=10).text
    assert len(others) * 33 * MIB < server.service.budget.used


def test_a_large_call_that_waits_holds_up_no_smaller_work_but_later_generations():
    async def main():
        budget = Budget(800 * MIB)
        first, large, small, generation = (CallMemory(budget) for _ in range(4))
        await first.request.add(400 * MIB)
        generation.begin_prompts()
        waits = [asyncio.create_task(large.request.add(400 * MIB))]
        waits.append(asyncio.create_task(generation.preparation.add(10 * MIB)))
        await asyncio.sleep(0)
        await small.request.add(20 * MIB)
        assert not any(wait.done() for wait in waits)
        first.close()
        await asyncio.gather(*waits)
        assert budget.used == 430 * MIB

    run(main())


def test_calls_never_wait_for_each_other():
    async def main():
        budget = Budget(800 * MIB)
        first, second = CallMemory(budget), CallMemory(budget)
        for memory in (first, second):
            await memory.request.add(300 * MIB)
        waiting = asyncio.create_task(first.preparation.add(300 * MIB))
        await asyncio.sleep(0)

        async def grow_too():
            try:
                await second.preparation.add(300 * MIB)
            finally:
                second.close()

        waiting.add_done_callback(first.close)
        outcomes = await asyncio.gather(waiting, grow_too(), return_exceptions=True)
        assert Counter(map(type, outcomes)) == {type(None): 1, OverloadedError: 1}

    run(main())


CALLS = st.fixed_dictionaries(
    {
        "request": st.integers(0, 120),
        "cost": st.integers(0, 500),
        "charged": st.integers(0, 300),
        "reply": st.none() | st.integers(0, 500),
        "cancelled_after": st.none() | st.integers(0, 4),
    }
)


@given(st.lists(CALLS, max_size=10))
@example([{"request": 100, "cost": 400, "charged": 0, "reply": 1, "cancelled_after": None}] * 6)
def test_any_calls_all_end_and_leave_nothing_behind(calls):
    """Sizes are in MiB. A call with a reply is a generation."""

    async def serve(threads, memory, request, cost, charged, reply, cancelled_after):
        if cancelled_after is not None:
            cancel_after(cancelled_after, asyncio.current_task())
        try:
            with suppress(OverloadedError, TooLargeError, asyncio.CancelledError):
                memory.request.raise_now(request * MIB)
                if reply is not None:
                    memory.begin_prompts()
                lease = memory.preparation
                await threads.run(Pool.HUGE, lambda: work.charge(charged * MIB), lease, cost * MIB)
                assert lease.size >= (cost + charged) * MIB
                await memory.begin_reply(0, 0, (reply or 0) * MIB)
                assert budget.used <= budget.capacity
                await asyncio.sleep(0)
        finally:
            memory.close()

    def cancel_after(passes, task):
        if passes:
            asyncio.get_running_loop().call_soon(cancel_after, passes - 1, task)
        else:
            task.cancel()

    async def main():
        serving = [serve(threads, CallMemory(budget), **call) for call in calls]
        ends = await asyncio.wait_for(asyncio.gather(*serving, return_exceptions=True), 20)
        assert not any(isinstance(end, Exception) for end in ends), ends

    budget, threads = Budget(), Threads()
    run(main())
    threads.close()
    assert (budget.used, budget.held_while_waiting.total) == (0, 0)
    assert not any([budget.queue, budget.replying, threads._slots[Pool.HUGE].taken.total])


@pytest.mark.parametrize("limit", [None, 50])
def test_a_call_with_thousands_of_choices_goes_in_batches_and_lets_others_in(start, limit):
    server = start(max_sequences=limit)
    server.engine.pace, server.engine.waits_for_reader, most = 0.1, False, 0
    prompts = [[5, number] for number in range(limit * 2 if limit else 400)]
    stream = server.client.complete_stream(prompts, n=8, max_tokens=2)
    whole = begun(stream)
    (other,) = server.client.chat_many([HI], max_tokens=1)
    assert other.finish_reason == "length"
    assert not whole.done()
    while not whole.done():
        most = max(most, server.service.admission.submitted.total)
        time.sleep(0.01)
    assert 0 < most <= (limit or 1024)
    assert whole.result().usage.completion_tokens == len(prompts) * 8 * 2
    assert_idle(server)


def test_more_choices_than_the_limit_are_refused_at_once(server):
    error = server.post("/v1/completions", prompt=["a"] * 300, n=128).json()["error"]
    assert error["message"] == "prompt: has 300 entries, and the limit is 256"
