"""Child processes on loopback, with their output in a file, that are always cleaned up."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import httpx
import psutil
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families

from harness import hub, paced_core

_Value = TypeVar("_Value")

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
QUICK_START = ROOT / "harness/quick_start"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_FRESH = {"cache-control": "no-cache"}
VLLM_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
VLLM_ON_CPU = VLLM_OFFLINE | {"VLLM_CPU_KVCACHE_SPACE": "2"}
VLLM_WITHOUT_GPU = VLLM_ON_CPU | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for(read: Callable[[], _Value], what: str, seconds: float = 30) -> _Value:
    deadline = time.monotonic() + seconds
    while not (value := read()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


class Process:
    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self._output = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self) -> str:
        return Path(self._output.name).read_text(errors="replace")

    def wait_until(self, read: Callable[[], _Value], what: str, seconds: float = 600) -> _Value:
        def attempt() -> _Value:
            value = read()
            if not value and self.popen.poll() is not None:
                raise RuntimeError(
                    f"exit {self.popen.returncode} before {what}:\n{self.output[-20_000:]}"
                )
            return value

        try:
            return wait_for(attempt, what, seconds)
        except BaseException:
            self.stop()
            raise

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                root = psutil.Process(self.popen.pid)
                return [root, *root.children(recursive=True)]
        return []

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.tree())

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self.tree()) / 1e6

    def peak_memory_mb(self) -> float:
        """Of the main process alone, and on Linux alone."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def stop(self) -> None:
        tree = self.tree()
        self.popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(20)
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Endpoint:
    """A server's two addresses."""

    target: str
    url: str

    def metric(self, name: str, **labels: str) -> float:
        text = httpx.get(f"{self.url}/metrics", headers=_FRESH).raise_for_status().text
        samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]
        named = [sample for sample in samples if sample.name == name]
        if not named:
            raise LookupError(f"there is no metric {name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def status(self, path: str = "/health") -> int:
        """0 if nothing answers."""
        try:
            return httpx.get(self.url + path).status_code
        except httpx.TransportError:
            return 0


class Tokenwire(Process, Endpoint):
    """A `tokenwire` command that has printed its addresses."""

    def __init__(
        self,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        program: Sequence[object] = (BIN / "tokenwire",),
    ) -> None:
        ports = {"TOKENWIRE_GRPC_PORT": "0", "TOKENWIRE_HTTP_PORT": "0"}
        super().__init__(*program, *arguments, env={**ports, **(env or {})})
        found = self.wait_until(
            lambda: re.search(r"(?:gRPC  (\S+)\n)?  REST  (\S+)/v1", self.output), "start-up"
        )
        assert found
        self.target, self.url = found.groups()


class VllmServe(Process, Endpoint):
    """One of vLLM's own servers, once it is ready."""

    def __init__(
        self,
        model: object,
        *flags: object,
        env: Mapping[str, str] | None = None,
        program: Path = BIN / "vllm",
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        # vLLM looks on PATH for the programs that pip installed beside it.
        env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **(env or {})}
        if not Path(str(model)).exists():
            flags = ("--revision", hub.commit_of(str(model)), *flags)
        super().__init__(
            program, "serve", model, "--host", "127.0.0.1", "--port", port, *flags, env=env
        )
        self.wait_until(lambda: self.status() == 200, "start-up")


@contextmanager
def running_paced_core(
    *options: object, step_ms: float = 20, prefill_chunk: int = 0, tokenizer: Path | None = None
) -> Iterator[tuple[Process, list[str]]]:
    """Yields the core, and the vLLM flags that connect a front end to it."""
    port, file = free_port(), tokenizer or hf_hub_download(SMOLLM2, "tokenizer.json")
    command = (sys.executable, paced_core.__file__, file, "--port", port, "--step-ms", step_ms)
    with Process(*command, "--prefill-chunk", prefill_chunk, *options) as core:
        yield core, paced_core.front_end_flags(port)


@contextmanager
def on_paced_core(
    *options: object, step_ms: float = 20, prefill_chunk: int = 0, model: str = SMOLLM2
) -> Iterator[tuple[Tokenwire, Process]]:
    """Yields a server with the real vLLM adapter, and the core behind it."""
    with running_paced_core(step_ms=step_ms, prefill_chunk=prefill_chunk) as (core, flags):
        command = ("serve", model, "--engine", "vllm", *options, "--", *flags)
        with Tokenwire(*command, env=VLLM_WITHOUT_GPU) as server:
            yield server, core
