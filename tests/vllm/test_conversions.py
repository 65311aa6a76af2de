"""Outputs that only vLLM's GPU runner makes, in vLLM's own classes."""

import io

import numpy as np
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask

from tokenwire_server.chat.job import Job, Sampling
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.engines.vllm.conversions import step_of


def test_a_last_step_has_its_masks_and_the_experts():
    experts = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
    scores = [{7: Logprob(-0.5, 2)}, {8: Logprob(-0.1, 1)}]
    masks = SamplingMask([[3, 7], [8]])
    delta = CompletionOutput(
        0, "", [7, 8], None, scores, routed_experts=experts, sampling_mask=masks
    )
    sampling = Sampling(max_tokens=2, logprobs=0, returns_mask=True, returns_experts=True)
    step = step_of(
        Job(Prompt([5, 6]), sampling), RequestOutput("0", None, [5, 6], None, [delta], True)
    )
    assert [(score.rank, score.mask) for score in step.scores] == [(2, [3, 7]), (1, [8])]
    assert np.array_equal(np.load(io.BytesIO(step.ending.experts)), experts)
