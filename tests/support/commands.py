"""The `tokenwire` command as a process."""

import os
import subprocess
import sys

from harness.processes import BIN, ROOT, VLLM_ON_CPU, Tokenwire
from tests.support import files

SCRIPTED = (sys.executable, "-m", "tests.support.scripted")


def tokenwire(*arguments, input=None, env=None):
    ports = {"TOKENWIRE_GRPC_PORT": "0", "TOKENWIRE_HTTP_PORT": "0"}
    return subprocess.run(
        [BIN / "tokenwire", *map(str, arguments)],
        input=input.encode() if isinstance(input, str) else input or b"",
        env={**os.environ, **ports, **(env or {})},
        capture_output=True,
        timeout=300,
    )


def refusal(*arguments, **options):
    """The one line that a command ends with, after any log lines."""
    done = tokenwire(*arguments, **options)
    lines = done.stderr.decode().splitlines()
    assert done.returncode == 1, lines
    assert lines[-1].startswith("tokenwire: "), lines
    assert b"Traceback" not in done.stderr
    return lines[-1]


def scripted_server(*options, pace=0.01):
    """`tokenwire serve`, whose engine says one word over and over."""
    env = {"PYTHONPATH": str(ROOT), "SCRIPTED_PACE": str(pace)}
    command = ("serve", files.qwen_folder(), "--engine", "none", "--served-model-name", "test")
    return Tokenwire(*command, *options, env=env, program=SCRIPTED)


def real_server(engine, model, *options, flags=(), env=None):
    # On a CPU, vLLM compiles some kernels at their first use, for longer than the default timeout.
    own = ["--stall-timeout", 300, "--", "--enforce-eager", *flags] if engine == "vllm" else []
    command = ("serve", model, "--engine", engine, "--dtype", "float32", *options, *own)
    return Tokenwire(*command, env=VLLM_ON_CPU | (env or {}))
