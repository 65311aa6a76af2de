"""The newest supported vLLM is named in several files, which must be raised together."""

import re

import pytest

from harness.processes import ROOT
from tokenwire_server.engines.vllm.releases import NEWEST, OLDEST


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("pyproject.toml", rf'"vllm>=0\.{OLDEST[1]},<0\.{NEWEST[1] + 1}"'),
        ("deploy/Dockerfile", rf"VLLM_VERSION=0\.{NEWEST[1]}\."),
        ("scripts/install_vllm.py", rf'"vllm==0\.{NEWEST[1]}\.'),
        ("docs/configuration.md", rf"0\.{OLDEST[1]} to 0\.{NEWEST[1]}"),
    ],
)
def test_each_file_names_the_supported_releases(file, pattern):
    assert re.search(pattern, (ROOT / file).read_text())
