"""Our calls for pausing, sleeping and changing weights, against the signatures of vLLM's."""

import asyncio
import inspect
from unittest.mock import create_autospec

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.gpu_worker import Worker

from harness import hub
from harness.processes import SMOLLM2
from tokenwire_server.checkpoint import resolve
from tokenwire_server.engines.vllm.weights.updates import VllmWeights
from tokenwire_server.weights.updates import UpdateChecker


def test_each_call_fits():
    llm, checkpoint = create_autospec(AsyncLLM, instance=True), resolve(SMOLLM2, weights=False)
    llm.vllm_config = VllmConfig(ModelConfig(SMOLLM2, revision=hub.commit_of(SMOLLM2)))
    ours = VllmWeights(llm, UpdateChecker(checkpoint), takes_images=False)
    for work in (
        *(
            ours.freeze(True),
            ours.thaw(),
            ours.reset_prefix_cache(True, True),
            ours.load(checkpoint),
        ),
        *(ours.sleep(True), ours.wake(["weights"]), ours.connect({"rank_offset": 1})),
        *(ours.start_transfer(), ours.receive({"names": []}), ours.finish_transfer()),
        ours.disconnect(),
    ):
        asyncio.run(work)  # The mock refuses a method or an argument that vLLM does not have.
    assert llm.update_weights.call_args.args[0].update_info == {"names": []}
    (method,), options = llm.collective_rpc.call_args
    assert options["kwargs"].keys() <= inspect.signature(getattr(Worker, method)).parameters.keys()
