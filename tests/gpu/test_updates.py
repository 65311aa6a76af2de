"""After an update, the server answers as a new `vllm serve` on those weights does."""

import json
from functools import partial

import httpx
import pytest

from tests.gpu.models import random_model
from tests.gpu.servers import (
    CHATS,
    QUICK,
    admin_of,
    answers,
    assert_same_answers,
    ours,
    theirs,
    together,
    update_under_streams,
)
from tests.support.examples import user


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", ()),
        pytest.param("qwen3_next", ("--gdn-prefill-backend", "triton"), marks=pytest.mark.kernels),
        pytest.param("qwen3_moe", ("--quantization", "fp8"), marks=pytest.mark.kernels),
    ],
    ids=["dense", "hybrid layers", "experts in fp8"],
)
def test_running_streams_finish_and_later_calls_get_the_new_weights(kind, flags):
    old, new = random_model(kind), random_model(kind, seed=1)
    starters = partial(ours, old, *QUICK, *flags), partial(theirs, new, *QUICK, *flags)
    with together(*starters) as (updated, fresh):
        answers(updated)
        update_under_streams(updated, new, CHATS)
        assert_same_answers(updated, fresh)


@pytest.mark.kernels
def test_an_offloaded_prefix_does_not_outlive_its_weights():
    offloading = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    offloading["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 28}
    chats = [[user(f"{word} rain falls on the plain. " * 40)] for word in ("No", "Some", "Much")]
    with (
        ours(random_model(), *QUICK, "--kv-transfer-config", json.dumps(offloading)) as server,
        admin_of(server) as admin,
    ):
        old = answers(server, chats)
        admin.update_weights(random_model(seed=1))
        assert old != answers(server, chats) == answers(server, chats, cache_salt="unused before")


@pytest.mark.kernels
def test_tensors_from_vllms_own_trainer_equal_the_folders():
    from transformers import AutoModelForCausalLM
    from vllm.distributed.weight_transfer import ipc_engine
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

    class WithKey(HTTPVLLMWeightSyncClient):
        def _post(self, path, json=None, **_):
            key = {"authorization": "Bearer root"}
            response = httpx.post(f"{self.base_url}/{path}", json=json, headers=key, timeout=120)
            assert response.is_success, response.text
            return response.json()

    flags = (*QUICK, "--weight-transfer-config", '{"backend": "ipc"}')
    pickles = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # CUDA's handles travel as pickles.
    with ours(random_model(), *flags, env=pickles) as server, admin_of(server) as admin:
        old, client = answers(server), WithKey(server.url)
        source = ModuleSource(AutoModelForCausalLM.from_pretrained(random_model(seed=1)).cuda())
        trainer = ipc_engine.IPCTrainerWeightTransferEngine.trainer_init(
            ipc_engine.IPCTrainerInitInfo(rank=0), client=client, source=source
        )
        trainer.send_weights()
        sent = answers(server)
        admin.update_weights(random_model(seed=1))
        assert old != sent == answers(server)
        client.start_weight_update()  # This one is abandoned.
        admin.update_weights(random_model())
        assert answers(server) == old
