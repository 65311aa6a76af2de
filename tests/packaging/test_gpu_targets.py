"""What `make test-gpu` and `make bench-gpu` do short of a GPU."""

import os
import subprocess
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import gpu
from benchmarks.callers import Load, measure
from benchmarks.clients import GrpcClient, RestClient
from harness.processes import ROOT
from tests.support.commands import scripted_server


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_it_stops_before_installing_anything(tmp_path, target):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "MAKEFLAGS": ""}
    done = subprocess.run(["make", target], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, "venv" in done.stdout) == (2, False)
    assert "needs an NVIDIA GPU" in done.stderr


@pytest.mark.parametrize(("name", "billions"), [("135M", 0.135), ("8B", 7.2)])
def test_the_models_have_their_sizes(tmp_path, name, billions):
    gpu.write_model(name, tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.02)


def test_the_callers_send_the_whole_load(monkeypatch):
    monkeypatch.setattr("benchmarks.callers._PROCESSES", 2)
    with scripted_server(env={"SCRIPTED_CONTEXT": "131072"}) as server:
        rest, grpc = partial(RestClient, server.url, "test"), partial(GrpcClient, server.target)
        (streams,) = measure(server, rest, Load(5, 2, 10), runs=1)
        assert server.metric("tokenwire_tokens_total", kind="completion") == 2 * 5 * 2 * 10
        (session,) = measure(server, grpc, Load(1, 1, 1, is_session=True), runs=1)
        assert server.metric("tokenwire_tokens_total", kind="prompt") > 2 * 150_000 / 5
    assert streams["tokens_per_s"] <= 5 / 0.01  # The engine's pace allows no more.
    assert session["request_ms"] >= 10


@pytest.mark.parametrize(
    ("values", "verdicts"),
    [
        ((99, 100, 30, 100), ["met", "met", "missed"]),
        ((10, 15, 30, 1), ["missed", "missed", "met"]),
    ],
)
def test_the_table_judges_both_transports_against_the_right_peer(values, verdicts):
    servers = (gpu.REST, gpu.GRPC, gpu.PYTHON, gpu.RUST)
    results = {
        title: {
            server: [{row.figure: value}] for server, value in zip(servers, values, strict=True)
        }
        for title, row in gpu.ROWS.items()
    }
    assert [line.split()[-2] for line in gpu.table(results).splitlines()[2:]] == verdicts
