"""TRL's GRPOTrainer, with its own transfer of the weights, and what only the GPU runner records."""

import io
from contextlib import nullcontext
from functools import partial

import numpy
import pytest
import torch

from tests.gpu.models import random_model
from tests.support import trl_training
from tests.support.adapters import base_model
from tests.support.commands import real_server
from tokenwire import Client

pytestmark = [pytest.mark.alone, pytest.mark.kernels]


def test_grpo_takes_two_steps(tmp_path):
    """NCCL refuses two ranks on one GPU, so with only one the trainer's transfer is left out."""
    options = *trl_training.serve_flags(), "--admin-key", "root"
    if torch.cuda.device_count() > 1:
        env, transfer = {"CUDA_VISIBLE_DEVICES": "1"}, nullcontext
    else:
        env, transfer = {}, partial(trl_training.updates_from_a_folder, tmp_path)
    with real_server("vllm", base_model(), *options, env=env) as server, transfer(server):
        url = server.url.replace("//", "//trl:root@")
        trl_training.assert_on_policy(trl_training.two_steps(base_model(), url, tmp_path, "cuda"))


def test_masks_and_experts_come_from_the_engine():
    flags = "--return-sampling-mask", "--logprobs-mode", "processed_logprobs"
    with (
        real_server(
            "vllm", random_model("qwen3_moe"), *flags, "--enable-return-routed-experts"
        ) as server,
        Client(server.target) as llm,
    ):
        options = {"return_sampling_mask": True, "return_routed_experts": True}
        reply = llm.complete([5, 6, 7], top_k=3, max_tokens=4, ignore_eos=True, **options)
    for token in reply.logprobs:
        assert token.token_id in token.sampling_mask
        assert len(token.sampling_mask) <= 3
    assert len(numpy.load(io.BytesIO(reply.routed_experts))) == 3 + 4 - 1  # The last is not fed.
