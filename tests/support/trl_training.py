"""A very short run of TRL's GRPOTrainer in server mode, for a CPU and a GPU alike."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

from tests.support.adapters import base_model
from tokenwire import Admin

_SET_BY_THE_TESTS = ("--host", "--port", "--dtype", "--gpu-memory-utilization")


def serve_flags():
    """What `trl vllm-serve` gives to `vllm serve`."""
    from trl.scripts import vllm_serve

    words = vllm_serve.build_command(vllm_serve.ScriptArguments(model="MODEL"))
    words = words[words.index("MODEL") + 1 :]
    for flag in _SET_BY_THE_TESTS:
        del words[words.index(flag) : words.index(flag) + 2]
    return words


@contextmanager
def updates_from_a_folder(folder, server):
    """In place of the trainer's transfer over NCCL. Yields the versions that the server gets."""
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration

    folder, versions = shutil.copytree(base_model(), folder / "policy"), []

    def update(generation):
        generation.model.save_pretrained(folder)
        with Admin(server.target, api_key="root") as admin:
            versions.append(admin.update_weights(folder, f"step-{len(versions)}").weights_version)

    with (
        patch.object(VLLMClient, "init_communicator"),
        patch.object(VLLMGeneration, "sync_weights", update),
    ):
        yield versions


def two_steps(model, url, folder, device):
    """Returns what the trainer logs of each step."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def share_of_even_ids(completion_ids, **_):
        return [sum(each % 2 for each in ids) / len(ids) for ids in completion_ids]

    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=8,
        use_cpu=device == "cpu",
        bf16=False,
        save_strategy="no",
        report_to=[],
        model_init_kwargs={"dtype": "float32"},
    )
    prompts = Dataset.from_dict({"prompt": ["The sky is", "Rain falls", "Hello", "One, two"]})
    trainer = GRPOTrainer(str(model), share_of_even_ids, config, prompts)
    trainer.train()
    return trainer.state.log_history[:2]


def assert_on_policy(steps):
    """The second step's scores agree only if the server has the first step's weights."""
    for step in steps:
        assert step["grad_norm"] > 0
        assert step["sampling/sampling_logp_difference/max"] < 1e-3
