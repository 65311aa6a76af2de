"""Tokenwire beside `vllm serve` and `vllm-rs` on a real GPU: `make bench-gpu`.

Each server in turn has the whole GPU, with default settings and dummy weights.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import agent
from benchmarks.callers import Load, measure
from benchmarks.clients import GrpcClient, RestClient
from benchmarks.frontends import PARSERS, Transports
from harness import gpu
from harness.processes import VLLM_OFFLINE, Process, Tokenwire, VllmServe

REST, GRPC, PYTHON, RUST = "tokenwire REST", "tokenwire gRPC", "vllm", "vllm-rs"
# What differs from SmolLM2-135M. The larger has the shape of Llama 3.1 8B, but for its vocabulary.
MODELS: dict[str, dict[str, int]] = {
    "135M": {"max_position_embeddings": 65_536},
    "8B": {
        "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096,
    },
}  # fmt: skip


class Row(NamedTuple):
    model: str
    load: Load
    figure: str
    peers: tuple[str, ...]
    """Tokenwire is compared with the best of these."""
    required: float


ROWS = {
    "8B, 256 streams, tokens/s": Row("8B", Load(256, 2, 200), "tokens_per_s", (PYTHON, RUST), 0.99),
    "135M, 1,024 streams, tokens/s": Row("135M", Load(1024, 2, 200), "tokens_per_s", (PYTHON,), 3),
    "A known session of 150 KB, ms to the first token": Row(
        "135M", Load(1, 12, 1, is_session=True), "request_ms", (PYTHON,), 0.5
    ),
}
Results = dict[str, dict[str, list[dict[str, float]]]]
"""By row and by server, the figures of each run."""


def write_model(name: str, folder: Path) -> None:
    """The weights' file is there only because a model must have one."""
    agent.write_model(folder)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | MODELS[name]))


@contextmanager
def serving(server: str, model: str) -> Iterator[tuple[Process, Transports]]:
    flags = ("--load-format", "dummy")
    if server == "tokenwire":
        with Tokenwire("serve", model, "--engine", "vllm", *flags, env=VLLM_OFFLINE) as ours:
            rest = partial(RestClient, ours.url, model, temperature=1)
            yield ours, {REST: rest, GRPC: partial(GrpcClient, ours.target, temperature=1)}
        return
    env = VLLM_OFFLINE | {"VLLM_USE_RUST_FRONTEND": str(int(server == RUST))}
    with VllmServe(model, *flags, *PARSERS, "--enable-auto-tool-choice", env=env) as peer:
        yield peer, {server: partial(RestClient, peer.url, model, temperature=1)}


def run(models: list[str], runs: int) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    for model in models:
        rows = {title: row for title, row in ROWS.items() if row.model == model}
        with tempfile.TemporaryDirectory() as folder:
            write_model(model, Path(folder))
            for server in ("tokenwire", PYTHON, RUST):
                with serving(server, folder) as (process, transports):
                    for title, row in rows.items():
                        for name, make_client in transports.items():
                            results[title][name] = measure(process, make_client, row.load, runs)
                            print(title, name, results[title][name], flush=True)
    return results


def table(results: Results) -> str:
    servers = (REST, GRPC, PYTHON, RUST)
    lines = [["", *servers, "To the peer (REST, gRPC)", "Required"], ["---"] * (len(servers) + 3)]
    for title, by_server in results.items():
        row = ROWS[title]
        middle = {
            server: statistics.median(figures[row.figure] for figures in by_server[server])
            for server in servers
        }
        is_rate = row.figure == "tokens_per_s"
        best = (max if is_rate else min)(middle[peer] for peer in row.peers)
        ratios = [middle[server] / best for server in (REST, GRPC)]
        is_met = min(ratios) >= row.required if is_rate else max(ratios) <= row.required
        verdict = f"{row.required}× {' or '.join(row.peers)}: {'met' if is_met else 'missed'}"
        cells = (f"{middle[server]:,.{0 if is_rate else 1}f}" for server in servers)
        lines.append([title, *cells, ", ".join(f"{ratio:.2f}×" for ratio in ratios), verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    card = gpu.name()
    results = run(args.models, args.runs)
    print(f"\nOn one {card}, the median of {args.runs} runs:\n\n{table(results)}")


if __name__ == "__main__":
    main()
