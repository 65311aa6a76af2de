"""Embeds, classifies and transcribes on real vLLM, behind Tokenwire and behind `vllm serve`."""

import argparse
import itertools
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil

from benchmarks import texts
from harness.processes import MINILM, VLLM_ON_CPU, Process, Tokenwire, VllmServe
from tokenwire import Client

STARTS, RUNS, PEER = 2, 2, "vllm serve"
_FLAGS = ("--dtype", "float32", "--enforce-eager")
_FILES = 16
_SPEECH = (
    "This is recording number {}. The doctor opened the window in the morning. My brother is going "
    "to the university today. Our teacher bought a beautiful new computer. The president will "
    "travel to America next summer. Her mother likes to listen to classical music."
)


class Task(NamedTuple):
    model: str
    inputs: Callable[[], list[Any]]
    over_rest: Callable[[httpx.Client, list[Any]], list[Any]]
    over_grpc: Callable[[Client, list[Any]], list[Any]]
    agree: Callable[[list[Any], list[Any]], bool]


def _passages() -> list[str]:
    prose = " ".join(message["content"] for n in range(20) for message in texts.history(n))
    return [prose[start : start + 150] for start in range(0, 150_000, 150)]


def _recordings() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.wav") for number in range(_FILES)]
        for path in paths:
            subprocess.run(
                ["espeak-ng", "-v", "en-us", "-s", "145", "-w", path, _SPEECH.format(path.stem)],
                check=True,
            )
        return [path.read_bytes() for path in paths]


def _listed(path: str, key: str, http: httpx.Client, passages: list[str]) -> list[Any]:
    response = http.post(path, json={"input": passages}).raise_for_status()
    return [entry[key] for entry in response.json()["data"]]


def _transcribed(http: httpx.Client, file: bytes) -> str:
    form: Any = {"files": {"file": ("a.wav", file)}, "data": {"language": "en"}}
    return str(http.post("/v1/audio/transcriptions", **form).raise_for_status().json()["text"])


def _side_by_side(call: Callable[[bytes], str], files: list[bytes]) -> list[str]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(call, files))


def _same_numbers(ours: list[Any], theirs: list[Any]) -> bool:
    return bool(np.allclose(ours, theirs, atol=1e-3))


def _same_words(ours: list[str], theirs: list[str]) -> bool:
    """The two resample differently, which changes a word now and then."""
    words = (" ".join(side).split() for side in (ours, theirs))
    return SequenceMatcher(None, next(words), next(words), autojunk=False).ratio() > 0.9


TASKS = {
    "embed": Task(
        MINILM,
        _passages,
        partial(_listed, "/v1/embeddings", "embedding"),
        Client.embed,
        _same_numbers,
    ),
    "classify": Task(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        _passages,
        partial(_listed, "/classify", "probs"),
        lambda llm, passages: [result.scores[:] for result in llm.classify(passages)],
        _same_numbers,
    ),
    "transcribe": Task(
        "openai/whisper-tiny",
        _recordings,
        lambda http, files: _side_by_side(partial(_transcribed, http), files),
        lambda llm, files: _side_by_side(lambda f: llm.transcribe(f, language="en").text, files),
        _same_words,
    ),
}


@contextmanager
def _server(name: str, task: Task) -> Iterator[tuple[Process, dict[str, Callable[[Any], Any]]]]:
    def rest(url: str) -> Callable[[Any], Any]:
        return partial(task.over_rest, httpx.Client(base_url=url, timeout=600))

    if name == PEER:
        with VllmServe(task.model, *_FLAGS, env=VLLM_ON_CPU) as process:
            yield process, {PEER: rest(process.url)}
        return
    with (
        Tokenwire("serve", task.model, *_FLAGS, env=VLLM_ON_CPU) as ours,
        Client(ours.target) as llm,
    ):
        yield (
            ours,
            {"tokenwire REST": rest(ours.url), "tokenwire gRPC": partial(task.over_grpc, llm)},
        )


def _measure(task: Task) -> dict[str, list[tuple[float, float]]]:
    """For each transport and run, the inputs in a second and the front end's CPU seconds."""
    figures: dict[str, list[tuple[float, float]]] = defaultdict(list)
    inputs, first = task.inputs(), list[Any]()
    for _, server in itertools.product(range(STARTS), (PEER, "tokenwire")):
        with _server(server, task) as (process, transports):
            front_end = psutil.Process(process.popen.pid)  # Without the engine, which is its child.
            for send in transports.values():
                send(inputs[: len(inputs) // 8])
            for _, name in itertools.product(range(RUNS), transports):
                cpu, started = sum(front_end.cpu_times()[:2]), time.monotonic()
                results = transports[name](inputs)
                rate = len(inputs) / (time.monotonic() - started)
                figures[name].append((rate, sum(front_end.cpu_times()[:2]) - cpu))
                if not task.agree(results, first := first or results):
                    raise RuntimeError(f"{name} gave other results than {PEER}")
    return figures


def _cell(values: tuple[float, ...], peers: float) -> str:
    middle = statistics.median(values)
    return f"{middle:.3g} ({min(values):.3g}-{max(values):.3g}), {middle / peers:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    names = parser.parse_args().tasks
    print("| Task | Server | Inputs/s | CPU seconds |\n|---|---|---|---|")
    for name in names:
        figures = _measure(TASKS[name])
        peers = list(map(statistics.median, zip(*figures[PEER], strict=True)))
        for server, runs in figures.items():
            cells = map(_cell, zip(*runs, strict=True), peers)
            print(f"| {name} | {server} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
