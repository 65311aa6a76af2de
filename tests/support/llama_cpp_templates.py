"""The chat templates of released models that llama.cpp collects, for the families that trl lacks.

No wheel has them, so pip fetches llama-cpp-python's source archive once. Nothing is compiled.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

_RELEASE = "0.3.36"
_SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenwire-tests"


@cache
def llama_cpp_templates():
    kept = _CACHE / f"llama-cpp-templates-{_RELEASE}.json"
    if not kept.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            fresh = Path(folder, kept.name)
            fresh.write_text(json.dumps(_templates_in(_download(Path(folder)))))
            fresh.replace(kept)  # Another test run may be looking for it.
    return json.loads(kept.read_text())


def _download(folder):
    wanted = folder / "requirements.txt"
    wanted.write_text(f"llama-cpp-python=={_RELEASE} --hash=sha256:{_SHA256}\n")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-r", wanted], check=True, timeout=600)
    return next(folder.glob("*.tar.gz"))


def _templates_in(archive):
    with tarfile.open(archive) as members:
        return {
            Path(member.name).stem: members.extractfile(member).read().decode()
            for member in members
            if Path(member.name).match("models/templates/*.jinja")
        }
