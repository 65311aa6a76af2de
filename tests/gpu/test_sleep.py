"""Sleep gives memory back, and the model, its adapter and its draft are whole afterwards."""

import json

import pytest

from harness import gpu
from tests.gpu.models import random_adapter, random_model
from tests.gpu.servers import QUICK, admin_of, answers, ours
from tokenwire import InvalidRequestError

# vLLM measures the whole GPU's memory as it falls asleep, and fails if that has grown.
pytestmark = pytest.mark.alone
SLEEPING = (*QUICK, "--enable-sleep-mode", "--no-enable-prefix-caching")


class TestWithAnAdapter:
    @pytest.fixture(scope="class")
    def served(self):
        with ours(random_model(), *SLEEPING, "--lora", f"tuned={random_adapter()}") as server:
            yield server

    @pytest.fixture
    def admin(self, served):
        with admin_of(served) as admin:
            yield admin

    @pytest.mark.kernels
    def test_memory_is_given_back(self, admin):
        awake = gpu.used_mib()
        admin.sleep()
        asleep = gpu.used_mib()
        admin.wake()
        assert awake - asleep > 1500  # The cache alone has 2,048.

    @pytest.mark.parametrize("discard", [False, True])
    def test_the_answers_are_the_same_afterwards(self, served, admin, discard):
        base, tuned = answers(served), answers(served, model="tuned")
        admin.sleep(discard_weights=discard)
        with pytest.raises(InvalidRequestError, match="asleep"):
            admin.load_adapter("other", random_adapter())
        admin.wake()
        if discard:
            admin.update_weights(random_model())
        assert answers(served) == base != tuned == answers(served, model="tuned")


@pytest.mark.kernels
def test_a_draft_is_still_of_use_after_the_weights_were_discarded():
    def accepted():
        before = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        answers(server)
        return server.metric("vllm:spec_decode_num_accepted_tokens_total") - before

    twin = random_model.__wrapped__()  # In a folder of its own, so that no update reloads it.
    draft = {"method": "draft_model", "model": str(twin), "num_speculative_tokens": 3}
    with (
        ours(random_model(), *SLEEPING, "--speculative-config", json.dumps(draft)) as server,
        admin_of(server) as admin,
    ):
        first = accepted()
        admin.sleep(discard_weights=True)
        admin.wake()
        admin.update_weights(random_model())
        assert accepted() > first / 2 > 0
