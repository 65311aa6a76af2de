"""Programs that are not Python packages. A missing one fails the test."""

import json
import os
import re
import shutil
import subprocess
from importlib.util import find_spec

from harness.processes import ROOT


def find(name):
    path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"], "/usr/sbin"])
    found = shutil.which(name, path=path)
    assert found, f"{name} is not installed; see docs/contributing.md"
    return found


def grpcurl_text(*arguments):
    done = subprocess.run(
        [find("grpcurl"), *arguments], capture_output=True, text=True, timeout=300
    )
    return done.stdout + done.stderr


def grpcurl(target, method, data):
    text = grpcurl_text("-plaintext", "-d", data, target, method)
    return [json.loads(part) for part in re.split(r"(?m)(?<=^})\n(?={)", text)]


def with_torchvision():
    """The variables with which a child process can import torchvision."""
    if find_spec("torchvision"):  # vLLM brings it on a host with a GPU.
        return {}
    prefix = ROOT / ".tools/torchvision"
    found = list(prefix.glob("lib/python3.*/site-packages"))
    assert found, "torchvision is not installed; see docs/contributing.md"
    paths = os.pathsep.join(filter(None, [str(found[0]), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": paths, "LD_PRELOAD": str(prefix / "lib/libstdc++.so.6")}
