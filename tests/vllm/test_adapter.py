"""The vLLM adapter on the official wheel's real AsyncLLM, with the paced core behind it."""

import asyncio
import os
import runpy
import signal
import time
from array import array
from functools import partial
from itertools import cycle, islice
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import pytest
from msgspec.structs import replace
from vllm import sampling_params
from vllm.v1.engine import EngineCoreRequest, core_client
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.serial_utils import MsgpackEncoder
from vllm.v1.structured_output import backend_guidance

from harness import hub
from harness.paced_core import REPLY
from harness.processes import SMOLLM2, on_paced_core, running_paced_core, wait_for
from tests.support import checkpoints, files
from tests.support.server import CHAT, HI, events
from tokenwire import Client, UnavailableError, UnsupportedError
from tokenwire_server.app.loading.loader import load_model
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.chat.job import Job, Sampling, Step
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.checkpoint import resolve
from tokenwire_server.engines.vllm import patches
from tokenwire_server.engines.vllm.core import Launch
from tokenwire_server.engines.vllm.engine import VllmEngine
from tokenwire_server.engines.vllm.launch.arguments import engine_arguments, parse_flags
from tokenwire_server.weights.updates import UpdateChecker

PARAMS = {
    "dim": 128, "n_layers": 1, "head_dim": 32, "hidden_dim": 128, "n_heads": 4, "n_kv_heads": 4,
    "norm_eps": 1e-5, "vocab_size": 32768, "max_position_embeddings": 8192,
}  # fmt: skip


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def processes(request):
    options = ("--stall-timeout", 1, "--workers", request.param)
    with (
        patch.dict(os.environ, {"VLLM_LOG_STATS_INTERVAL": "0.5"}),
        on_paced_core(*options, step_ms=2, prefill_chunk=4) as pair,
    ):
        yield pair


@pytest.fixture
def llm(processes):
    with Client(processes[0].target, max_retries=0, connections=16) as client:
        yield client


def test_both_transports_stream_the_cores_tokens(processes, llm):
    ids = list(llm.tokenize(REPLY).token_ids)
    reply = llm.chat_stream(HI, max_tokens=len(ids), n=2, return_token_ids=True).reply()
    assert [choice.message.content for choice in reply.response.choices] == [REPLY] * 2
    assert reply.token_ids == ids
    body = {"messages": HI, "max_tokens": len(ids), "stream": True}
    *chunks, _ = events(httpx.post(processes[0].url + CHAT, json=body))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == REPLY
    assert processes[0].metric("vllm:generation_tokens_total") == 3 * len(ids)


def test_the_gauge_that_routers_read_has_the_calls_in_our_own_queue():
    with on_paced_core(step_ms=1000) as (server, _), Client(server.target) as llm:
        streams = [llm.chat_stream(HI, n=128) for _ in range(10)]
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 1024, "the engine to fill")
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == 256, "the others to show")
        for stream in streams:
            stream.close()
        wait_for(lambda: not server.metric("vllm:num_requests_waiting"), "the queue to empty")


def test_a_known_history_goes_through_vllm(llm):
    chat = [*HI, *[{"role": "assistant", "content": "So?"}, *HI] * 20]
    expected = list(llm.tokenize_chat(chat).token_ids)
    for _ in range(6):
        reply = llm.chat(chat, max_tokens=3, n=2, return_token_ids=True)
        assert (reply.prompt_token_ids, reply.usage.completion_tokens) == (expected, 6)


@pytest.mark.parametrize("kind", [list, partial(array, "I")])
def test_the_core_gets_the_bytes_that_vllm_itself_would_pack(kind):
    ids, theirs = [0, 5, 262_143] * 500, runpy.run_path(core_client.__file__)["_with_packed_prompt"]
    request = EngineCoreRequest("id", ids, None, None, None, 0.0, None, None, None)
    ours = patches._with_packed_prompt(replace(request, prompt_token_ids=kind(ids)))
    sent = [list(map(bytes, MsgpackEncoder().encode(packed))) for packed in (ours, theirs(request))]
    assert sent[0] == sent[1]


def test_vllms_own_metrics_count_every_gap_between_tokens(processes, llm):
    def read():
        name = "vllm:inter_token_latency_seconds"
        parts = ("count", {}), ("bucket", {"le": "+Inf"}), ("sum", {})
        return [processes[0].metric(f"{name}_{part}", **labels) for part, labels in parts]

    before, decoding = read(), processes[0].metric("vllm:request_decode_time_seconds_sum")
    llm.chat(HI, max_tokens=30, n=5)
    decoding = processes[0].metric("vllm:request_decode_time_seconds_sum") - decoding
    grown = [now - earlier for now, earlier in zip(read(), before, strict=True)]
    assert grown == [5 * 29, 5 * 29, pytest.approx(decoding)]


def test_many_streams_at_once_lose_and_reorder_nothing(llm):
    expected = list(islice(cycle(llm.tokenize(REPLY).token_ids), 300))
    streams = [llm.chat_stream(HI, max_tokens=300, return_token_ids=True) for _ in range(200)]
    assert [stream.reply().token_ids for stream in streams] == [expected] * 200


@pytest.mark.parametrize(
    ("interval", "supported", "wrapped"), [(1, True, 2), (5, True, 5), (1, False, 20)]
)
def test_vllm_wraps_only_the_first_and_last_tokens_where_that_is_safe(interval, supported, wrapped):
    """Fails if a vLLM release closes the shortcut, which would cost speed and nothing else."""

    async def generate(engine):
        ended = asyncio.Event()
        outbox = SimpleNamespace(put=lambda step: steps.append(step) if step else ended.set())
        outbox.put_ids = lambda ids: steps.append(Step(ids))
        await engine.start(Job(Prompt([5]), Sampling(max_tokens=20)), outbox)
        await asyncio.wait_for(ended.wait(), 60)
        engine.close()

    steps, wrap = [], RequestState._new_request_output
    with (
        running_paced_core(step_ms=50) as (_, flags),
        patch.object(patches, "is_supported_release", return_value=supported),
        patch.object(RequestState, "_new_request_output", autospec=True, side_effect=wrap) as spy,
    ):
        values = {
            "model": SMOLLM2,
            "revision": hub.commit_of(SMOLLM2),
            "stream_interval": interval,
            **parse_flags(flags),
        }
        asyncio.run(
            generate(
                VllmEngine(
                    Launch(engine_arguments(values)), UpdateChecker(resolve(SMOLLM2, weights=False))
                )
            )
        )
    assert (spy.call_count, sum(len(step.token_ids) for step in steps)) == (wrapped, 20)


def test_vllm_accepts_every_option(llm):
    options = {"seed": -5, "top_k": 3, "min_p": 0.1, "logit_bias": {5: 1}, "stop_token_ids": [9]}
    options |= {"presence_penalty": 1, "repetition_penalty": 2, "cache_salt": "a", "max_tokens": 2}
    assert llm.chat(HI, **options, min_tokens=1, allowed_token_ids=[5]).finish_reason == "length"
    assert (
        llm.chat(HI, **options, response_format={"type": "json_object"}).finish_reason == "length"
    )
    with pytest.raises(UnsupportedError, match="--scheduling-policy priority"):
        llm.chat(HI, priority=1)


@pytest.mark.parametrize("way", ["cancel", "stop string"])
def test_the_core_is_told_to_abort(processes, llm, way):
    server, core = processes
    before = core.output.count("aborted")
    if way == "cancel":
        next(iter(llm.chat_stream(HI)))
    else:
        assert llm.chat(HI, stop=" lamp").text == REPLY.partition(" lamp")[0]
    wait_for(lambda: core.output.count("aborted") == before + 1, "the abort", seconds=10)
    assert server.metric("tokenwire_engine_jobs") == server.metric("tokenwire_active_calls") == 0


def test_vllms_statistics_are_logged_on_its_interval(processes, llm):
    llm.chat(HI, max_tokens=5)
    expected = "Avg generation throughput"
    if processes[0].popen.args[processes[0].popen.args.index("--workers") + 1] == "2":
        expected = "disabling stats logging"  # Each worker would see only a part.
    wait_for(lambda: expected in processes[0].output, "the log line")


def test_a_prompt_that_takes_longer_than_the_stall_timeout_is_progress(processes, llm):
    started = time.monotonic()
    llm.complete([5] * 8000, max_tokens=1)
    assert time.monotonic() - started > 3  # Three times the timeout, or this proves nothing.
    assert "has made no progress" not in processes[0].output


def test_grammars_are_offered_only_where_vllm_has_them():
    content = {"params.json": PARAMS, "tokenizer.model.v3": files.MISTRAL_V3}
    folder = files.new_folder(content | {"consolidated.safetensors": checkpoints.no_weights()})
    with running_paced_core() as (_, flags):
        settings = ServeSettings(model=str(folder), engine="vllm", use_vllm_tokenizer=True)
        model = load_model(settings, flags)
        model.engine.close()
    assert "SentencePiece" in model.missing["structured_output"]


def test_a_frozen_engine_turns_unready_recovers_and_at_last_ends_the_server(processes, llm):
    server, core = processes
    core.popen.send_signal(signal.SIGSTOP)
    try:
        with llm.chat_stream(HI):
            wait_for(lambda: server.status() == 503, "the stall")
        assert server.status("/health/live") == 200
        core.popen.send_signal(signal.SIGCONT)
        wait_for(lambda: server.metric("tokenwire_ready"), "every worker's recovery")
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 0, "an idle engine")
        core.popen.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError), Client(server.target, max_retries=0) as fresh:
            fresh.chat(HI)
        assert server.popen.wait(60) == 1
    finally:
        core.popen.send_signal(signal.SIGCONT)


def test_vllm_compiles_no_grammar_and_builds_no_vocabulary_on_the_event_loop():
    async def submit(engine):
        job = Job(Prompt([5]), Sampling(max_tokens=1, grammar='start: "a"'))
        (await engine.start(job, SimpleNamespace(put=repr)))()
        engine.close()

    with (
        running_paced_core() as (_, flags),
        patch.object(backend_guidance, "validate_guidance_grammar") as check,
        patch.object(sampling_params, "_get_llg_tokenizer") as vocabulary,
        patch.object(backend_guidance, "llguidance") as llguidance,
    ):
        launch = Launch(
            engine_arguments(
                {"model": SMOLLM2, "revision": hub.commit_of(SMOLLM2), **parse_flags(flags)}
            )
        )
        asyncio.run(submit(VllmEngine(launch, UpdateChecker(resolve(SMOLLM2, weights=False)))))
    assert check.mock_calls == vocabulary.mock_calls == llguidance.mock_calls == []
