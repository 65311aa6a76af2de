"""The files in deploy/, as far as they can be checked without Docker or a cluster."""

import os
import re
import shutil
import subprocess
import sys

import httpx
import kubernetes_validate
import pytest
import yaml

from harness.processes import BIN, ROOT, Process, free_port
from tests.support import programs
from tests.support.commands import scripted_server
from tests.support.server import RESPONSES
from tokenwire_server.cli.serve_line import read_serve_line

KUBERNETES = "1.34"


@pytest.fixture
def objects():
    return list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


def test_the_manifests_fit_the_schema_and_a_misspelled_key_would_not(objects):
    for manifest in objects:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)
    objects[0]["spec"]["template"]["spec"]["volume"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(objects[0], KUBERNETES, strict=True)


def test_the_deployment_suits_a_full_cluster(objects):
    deployment = objects[0]["spec"]
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert "memory" in container["resources"]["requests"]
    assert read_serve_line(container["args"]).engine_flags == []
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert "HF_TOKEN" in variables
    (cache,) = [
        m for m in container["volumeMounts"] if variables["HF_HOME"].startswith(m["mountPath"])
    ]
    (volume,) = [item for item in pod["volumes"] if item["name"] == cache["name"]]
    claims = [
        item["metadata"]["name"] for item in objects if item["kind"] == "PersistentVolumeClaim"
    ]
    assert volume["persistentVolumeClaim"]["claimName"] in claims


def test_the_dockerfile_changes_no_package_of_the_image(tmp_path):
    """Runs its RUN line in an environment that, like vLLM's image, overrides a pin of torch's."""
    image, source = tmp_path / "image", tmp_path / "src"
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    (site,) = image.glob("lib/*/site-packages")
    for name, version, needs in (
        ("vllm", "0.36.0", "torch"),
        ("torch", "2.14.0", "six==1.16.0"),
        ("six", "1.17.0", ""),  # A small package in the place of NCCL.
    ):
        (info := site / f"{name}-{version}.dist-info").mkdir()
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (info / "METADATA").write_text(metadata + (f"Requires-Dist: {needs}\n" if needs else ""))
    source.mkdir()
    dockerfile = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    for name in re.findall(r"\S+", " ".join(re.findall(r"(?m)^COPY (.*) \S+$", dockerfile))):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    before = {path.name for path in site.glob("*.dist-info")}
    (command,) = re.findall(r"(?m)^RUN (.*)", dockerfile)
    path = os.pathsep.join([str(image / "bin"), str(BIN), os.environ["PATH"]])
    subprocess.run(
        command.replace("/src", str(source)).replace("--system", f"--python {image}/bin/python"),
        shell=True,
        check=True,
        env={**os.environ, "PATH": path},
    )
    assert before < {path.name for path in site.glob("*.dist-info")}
    assert b"--headless" in subprocess.check_output([image / "bin/tokenwire", "serve", "--help"])


@pytest.mark.programs
def test_a_follow_up_may_reach_the_other_replica(objects, tmp_path):
    """Runs the manifest's Redis and two of its servers, with its arguments and variables."""
    port = free_port()
    servers, redis = (
        each["spec"]["template"]["spec"]["containers"][0]
        for each in objects
        if each["kind"] == "Deployment"
    )
    (service,) = [
        each for each in objects if each["spec"].get("ports", [{}])[0].get("port") == 6379
    ]
    address = f"{service['metadata']['name']}:6379"

    def expanded(container, text):
        secrets = {
            each["name"]: each["valueFrom"]["secretKeyRef"]["key"]
            for each in container["env"]
            if "valueFrom" in each
        }
        text = re.sub(r"\$\((\w+)\)", lambda found: secrets[found[1]], text)
        return text.replace(address, f"127.0.0.1:{port}")

    env = {
        each["name"]: expanded(servers, each["value"])
        for each in servers["env"]
        if each["name"].startswith("TOKENWIRE_") and "value" in each
    }
    command = [programs.find("redis-server"), *(expanded(redis, word) for word in redis["args"])]
    options = (*servers["args"][1:], "--drain-delay=0")
    with (
        Process(*command, "--bind", "127.0.0.1", "--port", port, "--dir", tmp_path),
        scripted_server(*options, env=env) as first,
        scripted_server(*options, env=env) as second,
    ):
        body = {"input": "Hi", "max_output_tokens": 16}
        body["previous_response_id"] = httpx.post(first.url + RESPONSES, json=body).json()["id"]
        assert httpx.post(second.url + RESPONSES, json=body).status_code == 200
