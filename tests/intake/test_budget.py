"""The memory budget, and requests that are refused before they cost much."""

import gc
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.processes import wait_for
from tests.support import files
from tests.support.commands import scripted_server
from tests.support.examples import user
from tests.support.scripted import HANG
from tests.support.server import HI, MESSAGES, assert_idle, run
from tokenwire import (
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    TooLargeError,
)
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire_server.intake.memory import scanning
from tokenwire_server.intake.memory.budget import Budget, Reservation
from tokenwire_server.intake.memory.host import default_budget_mib
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.prompts.jinja import sandbox as template

MIB = 1 << 20
SCORED = {"logprobs": True, "top_logprobs": 20}


@given(
    st.lists(st.tuples(st.sampled_from(["request", "preparation", "reply"]), st.integers(0, 99)))
)
def test_a_call_holds_the_sum_of_its_leases(changes):
    budget, sizes = Budget(), {}
    call = CallMemory(budget)
    for name, size in changes:
        getattr(call, name).lower_to(size)
        getattr(call, name).raise_now(size)
        sizes[name] = size
        assert budget.used == sum(sizes.values())
    assert call.only_reply().size == budget.used == sum(sizes.values())
    call.close()
    assert budget.used == 0


def test_a_call_that_could_never_fit_is_told_to_split_or_stream(start):
    server = start(budget=Budget(64 * MIB))
    with pytest.raises(TooLargeError, match="split the request"):
        server.client.tokenize("a " * 1_000_000, return_pieces=True, return_offsets=True)
    assert server.client.count("a " * 1_000_000) == 1_000_001
    options = {"n": 16, "max_tokens": 1000, "ignore_eos": True, **SCORED}
    response = server.post(**options)
    assert (response.status_code, server.engine.jobs) == (413, [])
    assert "stream the reply" in response.text
    with server.client.chat_stream(HI, **options) as stream:
        assert next(iter(stream)).logprobs
    assert_idle(server)


def test_work_that_turns_out_larger_than_its_estimate_is_stopped(start):
    server = start(budget=Budget(16 * MIB), context_length=10**6)
    longest = max(range(4000), key=lambda token: len(server.tokenizer.pieces[token]))
    with pytest.raises(TooLargeError):
        server.client.detokenize([longest] * 300_000)
    server.engine.script = [[5] * 30] * 400 + [HANG]
    with pytest.raises(TooLargeError):
        server.client.chat(HI, **SCORED)
    assert_idle(server)


def test_small_calls_go_on_while_large_ones_have_all_that_they_may(start):
    server = start(budget=Budget(64 * MIB))
    held = Reservation(server.service.budget)
    run(held.add(server.service.budget.largest))
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.client.tokenize, "a " * 200_000, return_pieces=True)
        wait_for(lambda: server.metric("tokenwire_memory_waiting_calls"), "the call to wait")
        assert server.client.chat(HI, max_tokens=2).usage.completion_tokens == 2
        run(close(held))
        assert large.result().count == 200_001
    assert_idle(server)


async def close(reservation):
    reservation.close()


@pytest.mark.parametrize("path", [files.qwen_folder, lambda: files.tekken_file(13)])
@pytest.mark.parametrize("pieces", [1, 999])
def test_a_prompt_far_past_the_context_is_refused_after_little_work(start, path, pieces):
    server = start(path())
    texts = [f"{n} " + "fog<|im_end|> " * (500_000 // pieces) for n in range(pieces)]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    for ask in (lambda: server.client.chat(chat), lambda: server.client.complete("".join(texts))):
        with (
            patch.object(server.tokenizer, "encode", wraps=server.tokenizer.encode) as spy,
            pytest.raises(ContextLengthError, match=r"8192 tokens, and the prompt has .* or more"),
        ):
            ask()
        assert sum(len(call.args[0]) for call in spy.call_args_list) < 600_000
    refusal = server.post(MESSAGES, messages=chat, max_tokens=1).json()
    assert refusal["error"]["message"].startswith("prompt is too long")


def test_a_long_text_that_fits_is_not_refused(start):
    server = start(files.folder_for_template(files.trl_templates()["gemma3"]))
    padded = [user("Hi" + " " * 500_000)]  # The template trims it.
    assert server.client.chat(padded, max_tokens=1).usage.prompt_tokens < 20
    cut = server.client.chat([user("fog " * 200_000)], max_tokens=1, truncate_prompt_tokens=50)
    assert cut.usage.prompt_tokens == 50


def test_tiny_values_in_great_numbers_are_refused_before_they_are_parsed(server):
    for body, problem in (({"a": [[]] * 500_001}, "objects"), ({"a": [1] * 4_000_001}, "values")):
        response = server.post(**body)
        assert (response.status_code, problem in response.text) == (413, True)
    assert server.post("/tokenize", prompt='\\"{[' * 300_000).status_code == 200
    tool = {"function": {"name": "f", "parameters": {"enum": [[]] * 500_001}}}
    with pytest.raises(TooLargeError, match=r"^tools\[0\].parameters: the JSON has"):
        server.client.tokenize_chat(HI, tools=[tool])
    with pytest.raises(grpc.RpcError, match="more than 500000 fields"):
        server.client.channel.unary_unary("/tokenwire.v1.ChatService/Chat")(b"\x12\0" * 600_000)
    assert_idle(server)


@given(
    st.lists(st.lists(st.text('"\\[{,:a', max_size=6), max_size=2), max_size=6), st.integers(1, 9)
)
def test_only_what_is_outside_strings_is_counted(value, step):
    with patch.object(scanning, "_COUNTED_AT_ONCE", step):
        counted = scanning._count_outside_strings(json.dumps(value).encode())
    assert counted == (1 + len(value), sum(max(len(part) - 1, 0) for part in (value, *value)))


def test_a_grpc_request_is_not_serialised_again_to_learn_its_size(server):
    with patch.object(ChatRequest, "ByteSize", side_effect=AssertionError):
        assert server.client.chat(HI, max_tokens=2).usage.completion_tokens == 2


def test_work_stops_when_its_caller_leaves(server):
    encode, calls, left = server.tokenizer.encode, [], threading.Event()

    def held(text, **options):
        calls.append(text)
        assert left.wait(30)
        return encode(text, **options)

    with patch.object(server.tokenizer, "encode", held):
        with pytest.raises(DeadlineExceededError):
            server.client.count("fog " * 1_000_000, timeout=1)
        assert_idle(server)
        left.set()
        for pool in server.service._preparer.threads._pools.values():
            pool.shutdown()
    assert 0 < len(calls) < 6


def test_a_template_that_loops_costs_only_its_own_call(start):
    source = (
        "{% for a in messages %}{% for b in messages %}{% set c = b.content[:0] %}{% endfor %}"
        "{{ a.content }}{% endfor %}"
    )
    server = start(files.folder_for_template(source))
    with patch.object(template, "MAX_SECONDS", 1), ThreadPoolExecutor(9) as pool:
        slow = [pool.submit(server.client.tokenize_chat, [user("a")] * 10_000) for _ in range(2)]
        wait_for(lambda: server.metric("tokenwire_active_calls") == 2, "the calls to begin")
        assert server.client.count("fog " * 5000)
        assert not any(call.done() for call in slow)
        for call in slow:
            with pytest.raises(InvalidRequestError, match="more than 1 seconds to render"):
                call.result()


def test_work_that_finds_no_room_halfway_waits_and_starts_again(start):
    server = start(budget=Budget(96 * MIB))

    def tokenize(_):
        return server.client.tokenize("1 2 3 4 5 " * 110_000).count

    with ThreadPoolExecutor(5) as pool:
        assert set(pool.map(tokenize, range(5))) == {550_001}
    assert_idle(server)


def test_wide_characters_long_numbers_and_many_small_documents_count_too(start):
    server = start(budget=Budget(256 * MIB))
    with pytest.raises(TooLargeError, match="memory"):
        server.client.tokenize("\U00020001" * 200_000, return_offsets=True)
    assert "400 digits" in server.post(a=[10**4000] * 600).text
    nested = '{"a":[%s]}' % ",".join(["[" * 20 + "]" * 20] * 1500)  # noqa: UP031
    tools = [{"function": {"name": f"f{n}", "parameters": nested}} for n in range(60)]
    with pytest.raises(TooLargeError, match="memory"):
        server.client.chat(HI, tools=tools)


@pytest.mark.parametrize(
    ("groups", "limits", "mib"),
    [
        ("0::/\n", {"memory.max": 2 << 30}, 512),
        ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": 1 << 30}, 256),
        ("4:cpu,memory:/docker/1\n0::/\n", {"memory/memory.limit_in_bytes": 4 << 30}, 1024),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": (1 << 63) - 4096}, 16 << 10),
        ("0::/\n", {"memory.max": 100 << 20}, 64),
    ],
)
def test_the_default_budget_is_a_quarter_of_the_container_or_the_host(
    tmp_path, groups, limits, mib
):
    contents = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    for name, text in {"proc/self/cgroup": groups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with patch("psutil.virtual_memory", return_value=Mock(total=64 << 30)):
        assert default_budget_mib(tmp_path) == mib


def test_the_budget_is_logged_and_reported():
    with scripted_server() as server:
        mib = int(server.metric("tokenwire_memory_budget_bytes")) >> 20
        assert mib == default_budget_mib()
        assert f"Open calls may take {mib} MiB" in server.output


def test_no_cache_keeps_the_text_of_a_chat_whose_mask_was_made(server):
    chat = [*HI, {"role": "assistant", "content": "Yes"}]
    tracemalloc.start()
    try:
        for number in range(8):
            options = {"chat_template_kwargs": {"note": f"{number}" * 200_000}}
            server.client.tokenize_chat(chat, return_assistant_mask=True, **options)
        gc.collect()
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/json/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 250_000
