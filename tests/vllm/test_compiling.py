"""A compiler below the engine is progress, and an engine that only spins is not."""

import os
import sys
import time

from harness.processes import Process, wait_for
from tokenwire_server.engines.vllm.compiling import CompilerWatch

ENGINE = """
import os, subprocess, sys
print("spinning", flush=True)
while not os.path.exists(sys.argv[1]):
    pass
subprocess.run([sys.executable, "-c", "while True: pass"])
"""


def test_only_a_program_that_the_engine_starts_counts(tmp_path):
    with Process(sys.executable, "-c", ENGINE, tmp_path / "compile") as engine:
        engine.wait_until(lambda: "spinning" in engine.output, "start-up")
        watch = CompilerWatch(os.getpid())
        time.sleep(0.5)
        assert not watch.has_worked()
        (tmp_path / "compile").touch()
        for _ in range(3):
            wait_for(watch.has_worked, "the compiler to be seen")
