"""What the paced core cannot show: grammars, logprobs, the prefix cache, adapters and aborts."""

import json
import re

import httpx
import jsonschema
import pytest
import torch
from transformers import LlamaForCausalLM

from harness.processes import wait_for
from tests.support.adapters import adapter_folder, adapter_weights, base_model, greedy_ids
from tests.support.examples import tool
from tests.support.server import HI, begun
from tests.support.weights import GREEDY, PROMPT
from tokenwire import Client


def test_the_engine_is_scheduled_as_on_a_gpu_and_every_patch_is_on(served):
    assert re.search(r"V1 LLM engine \(v0\.\d+\.\d+\).*device_config=cuda", served.output)
    assert "outside the supported releases" not in served.output
    assert "Streaming costs more CPU" not in served.output


def test_compiling_kernels_is_no_stall(served):
    def durations():
        return re.findall(r"method=Complete .* ms=([\d.]+)", served.output)[:2]

    wait_for(lambda: len(durations()) == 2, "both calls to be logged")
    assert min(map(float, durations())) > 7000
    assert "has made no progress" not in served.log_of_first_calls


def test_the_base_and_an_adapter_share_batches_and_not_prefixes(llm):
    expected = [greedy_ids(weights, PROMPT, 16) for weights in ({}, adapter_weights(1))]
    assert expected[0] != expected[1]
    for _ in ("new", "cached"):
        streams = [
            llm.complete_stream(PROMPT, model=name, max_tokens=16, **GREEDY)
            for name in ("", "tuned") * 3
        ]
        assert [stream.reply().token_ids for stream in streams] == expected * 3


def test_a_replaced_adapter_gets_none_of_the_old_cache(llm, admin):
    for seed in (3, 4):
        admin.load_adapter("other", adapter_folder(adapter_weights(seed)))
        reply = llm.complete(PROMPT, model="other", max_tokens=8, **GREEDY)
        assert reply.token_ids == greedy_ids(adapter_weights(seed), PROMPT, 8)
        assert reply.usage.cached_tokens == 0
    admin.unload_adapter("other")


def test_logprobs_of_a_chunked_prompt_and_its_output_are_those_of_transformers(llm):
    options = {"logprobs": 2, "prompt_logprobs": 2, "max_tokens": 6, "seed": 1, "ignore_eos": True}
    plain = begun(llm.complete_stream([7, 8], max_tokens=200, ignore_eos=True))
    (choice,) = llm.complete(PROMPT, **options).response.choices
    first, *entries = [*choice.prompt_logprobs, *choice.logprobs]
    ids = [first.token_id, *(entry.token_id for entry in entries)]
    model = LlamaForCausalLM.from_pretrained(base_model())
    expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1).detach()
    assert (ids[:300], len(ids)) == (PROMPT, 306)
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert [top.token_id for top in entry.top] == row.topk(2).indices.tolist()
    assert plain.result().usage.completion_tokens == 200


def test_grammars_hold_a_model_with_random_weights(llm):
    light = tool("light", strict=True, room={"enum": ["hall", "attic"]}, on={"type": "boolean"})
    schema = light["function"]["parameters"] | {"additionalProperties": False}
    light["function"]["parameters"] = schema
    options = {"n": 4, "seed": 1, "max_tokens": 300, "reasoning_effort": "none"}
    answers = llm.chat(HI, structured_outputs={"regex": r"\d{3}-[A-C]/é"}, **options)
    for choice in answers.response.choices:
        assert re.fullmatch(r"\d{3}-[A-C]/é", choice.message.content)
    forced = {"tools": [light], "tool_choice": "required", "parallel_tool_calls": False}
    for choice in llm.chat(HI, **forced, **options).response.choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.arguments), schema)


def test_a_cancelled_call_leaves_the_scheduler(served, llm):
    def running():
        text = httpx.get(f"{served.url}/metrics", headers={"authorization": "Bearer one"}).text
        return float(re.search(r"(?m)^vllm:num_requests_running\S* (\S+)", text)[1])

    with llm.complete_stream([5], max_tokens=2000, n=8, ignore_eos=True):
        wait_for(lambda: running() == 8, "the call to run")
    wait_for(lambda: running() == 0, "the abort", seconds=5)  # It would run for half a minute.


def test_one_key_cannot_confirm_anothers_prompt(served, llm):
    secret = list(range(700, 1000))
    with Client(served.target, api_key="two") as other:
        counts = [
            each.complete(secret, max_tokens=1).usage.cached_tokens
            for each in (llm, other, llm, other)
        ]
    assert list(map(bool, counts)) == [False, False, True, True]
