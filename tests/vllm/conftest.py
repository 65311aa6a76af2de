"""These tests need vLLM, but no engine that generates."""

import os

from harness.processes import VLLM_WITHOUT_GPU

os.environ.update(VLLM_WITHOUT_GPU)
