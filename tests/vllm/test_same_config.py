"""Given the same flags on H100s, the engine gets the configuration that `vllm serve` gives it."""

import json
import os
import subprocess
import sys

import pytest
from transformers import Qwen3MoeConfig

from harness import hub, stand_in
from harness.processes import ROOT, SMOLLM2
from tests.support import checkpoints, files
from tests.support.vllm_lines import LINES
from tests.vllm.test_setup import LARGE_3, STATED, sharded

# The fields that may differ, by a part of their dotted names, each with the reason.
INTENDED = {
    "structured_outputs_config.backend": "Our grammars are llguidance's.",
    "structured_outputs_config.reasoning_parser": "The thinking block is part of our grammars.",
    "reasoning_config": "The same: the engine is given no reasoning parser.",
    "load_format": "A named format is left as auto, which finds it too, and frees a draft model.",
    "config_format": "The same.",
    "tokenizer_mode": "The same.",
    "instance_id": "vLLM draws it anew each time.",
    "data_parallel_master_port": "The same.",
    "_data_parallel_master_port_list": "The same.",
}


def qwen_moe():
    config = Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16").to_dict()
    content = {path.name: path for path in files.qwen_folder().iterdir()}
    return files.new_folder(
        content | {"config.json": config, "model.safetensors": checkpoints.no_weights()}
    )


def command_lines():
    small = sharded(STATED | {"vocab_size": 49152}).original
    named = [SMOLLM2, "--revision", commit := hub.commit_of(SMOLLM2)]
    draft = {"method": "draft_model", "model": SMOLLM2, "revision": commit}
    draft["num_speculative_tokens"] = 2
    return {
        "no flags": named,
        "tuned": [*named, "--dtype", "half", "--max-model-len", "4k", "-O1", "--max_num_seqs", "7",
                  "--served-model-name", "a", "b", "--no-enable-prefix-caching"],
        "auto length": [*named, "--max-model-len", "auto", "--generation-config", "vllm"],
        "pipeline parallel": [small, "-tp", "4", "-pp", "2"],
        "two nodes": [small, "-tp", "8", "-pp", "2", "--nnodes", "2", "--node-rank", "1",
                      "--master-addr", "127.0.0.1", "--headless"],
        "mistral large 3": [sharded(LARGE_3).original, *LINES["mistral-large-3"][1:]],
        "expert parallel": [qwen_moe(), *LINES["qwen3.5"][1:], "--api-server-count", "1"],
        "draft in another format": [small, "--speculative-config", json.dumps(draft)],
    }  # fmt: skip


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    path, address = (
        tmp_path_factory.mktemp("h100") / "configs.json",
        ["--host", "127.0.0.1", "--port", "0"],
    )
    lines = {name: [*map(str, words), *address] for name, words in command_lines().items()}
    subprocess.run(
        [sys.executable, "-m", "tests.vllm.h100", path],
        input=json.dumps(lines).encode(),
        env={**os.environ, **stand_in.environment(), "TOKENWIRE_GRPC_PORT": "0"},
        cwd=ROOT,
        check=True,
    )
    return json.loads(path.read_text())


def differences(pair):
    ours, theirs = pair["tokenwire"], pair["vllm"]
    assert len(theirs) > 400
    both = {name: (ours.get(name), theirs.get(name)) for name in ours.keys() | theirs.keys()}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def reason_for(field):
    return next((key for key in INTENDED if f".{key}." in f".{field}."), None)


def test_every_field_is_equal_or_meant_to_differ(configs):
    unexplained = {
        (line, field): values
        for line, pair in configs.items()
        for field, values in differences(pair).items()
        if not reason_for(field)
    }
    assert unexplained == {}


def test_every_intended_difference_is_real(configs):
    assert {reason_for(field) for pair in configs.values() for field in differences(pair)} >= set(
        INTENDED
    )


def test_an_h100_gets_its_full_batch(configs):
    ours = configs["no flags"]["tokenwire"]
    assert ours["scheduler_config.max_num_seqs"] == "1024"
    assert ours["scheduler_config.max_num_batched_tokens"] == "8192"


def test_a_draft_model_is_left_to_load_in_its_own_format(configs):
    ours = configs["draft in another format"]["tokenwire"]
    formats = (
        "load_config.load_format",
        "model_config.config_format",
        "model_config.tokenizer_mode",
    )
    assert {pair["tokenwire"][name] for pair in configs.values() for name in formats} == {"auto"}
    assert (
        "LlamaForCausalLM" in ours["speculative_config.draft_model_config.hf_config.architectures"]
    )
