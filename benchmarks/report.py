"""Prints the tables of docs/performance.md from build/frontends.json, and draws its chart."""

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

REST, SHARED, GRPC = OURS = ("tokenwire REST", "tokenwire multiplexed", "tokenwire gRPC")
PYTHON, RUST = "vllm", "vllm-rs"
SERVERS = (*OURS, PYTHON, RUST)
_COLOURS = ("#1f6fb5", "#16a085", "#6fb1e5", "#8a8a8a", "#c4c4c4")
# For each load: the figure that matters, its scale, and its unit.
_HEADLINES = {
    "stream64": ("cpu_us_per_token", 1, "CPU µs per token"),
    "tools": ("cpu_us_per_token", 1, "CPU µs per token"),
    "stream512": ("tokens_per_s", 1, "tokens/s"),
    **dict.fromkeys(
        ("session", "growing", "known", "unseen", "short"),
        ("cpu_us_per_token", 1000, "CPU ms per request"),
    ),
}
_CLIENT_ROWS = (
    *(
        (load, name)
        for load in ("stream64", "short")
        for name in ("tokenwire Python client", SHARED)
    ),
    ("short", "tokenwire chat_many"),
)
Runs = dict[str, dict[str, list[dict[str, float]]]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _spread(values: list[float]) -> str:
    return f"{_number(statistics.median(values))} ({_number(min(values))}-{_number(max(values))})"


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def _heading(*cells: str) -> None:
    print()
    _row(*cells)
    print("|" + "---|" * len(cells))


def _headline(runs: Runs, load: str, server: str) -> list[float]:
    key, scale, _ = _HEADLINES[load]
    return [run[key] / scale for run in runs[load][server]]


def print_tables(runs: Runs) -> None:
    _heading("Load", *SERVERS, "To `vllm`", "To `vllm-rs`")
    for load, (_, _, unit) in _HEADLINES.items():
        values = {server: _headline(runs, load, server) for server in SERVERS}
        middle = {server: statistics.median(samples) for server, samples in values.items()}
        cells = list(map(_spread, values.values()))
        for peer in (PYTHON, RUST):
            cells.append(", ".join(f"{middle[ours] / middle[peer]:.2f}×" for ours in OURS))
        _row(f"{load}, {unit}", *cells)
    _heading("The Python client", "Its CPU, µs", "The server's CPU, µs", "To `vllm-rs`")
    for load, server in _CLIENT_ROWS:
        own = [run["client_cpu_us_per_token"] for run in runs[load][server]]
        costs, peers = (
            [run["cpu_us_per_token"] for run in runs[load][name]] for name in (server, RUST)
        )
        ratio = statistics.median(costs) / statistics.median(peers)
        _row(f"{load}, {server}", _spread(own), _spread(costs), f"{ratio:.2f}×")
    _heading("API", "stream64, CPU µs per token", "tools", "To Chat Completions")
    for api in ("Responses", "Messages"):
        pairs_of_costs = [
            [_headline(runs, load, server) for server in (f"tokenwire {api}", REST)]
            for load in ("stream64", "tools")
        ]
        ratios = (
            statistics.median(costs) / statistics.median(chat) for costs, chat in pairs_of_costs
        )
        spreads = (_spread(costs) for costs, _ in pairs_of_costs)
        _row(api, *spreads, ", ".join(f"{ratio:.2f}×" for ratio in ratios))
    _heading("stream64", _HEADLINES["stream64"][2], "To `vllm`")
    for server in ("bare uvicorn", "bare grpc.aio", "vllm-rs gRPC"):
        costs, peers = (_headline(runs, "stream64", name) for name in (server, PYTHON))
        _row(server, _spread(costs), f"{statistics.median(costs) / statistics.median(peers):.2f}×")
    _heading("Load", "Server", "First token, ms (p50, p99)", "Between messages, ms", "Memory, MB")
    for load in ("stream64", "stream512"):
        for server in SERVERS:
            figures = runs[load][server]
            middles = {
                key: _number(statistics.median(run[key] for run in figures)) for key in figures[0]
            }
            pairs = [
                f"{middles[f'{n}_p50_ms']}, {middles[f'{n}_p99_ms']}"
                for n in ("first_token", "gap")
            ]
            _row(load, server, *pairs, middles["memory_mb"])


def draw_chart(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    grid = figure.subplots(2, len(_HEADLINES) // 2, sharey=True)
    for axes, load in zip(grid.flat, _HEADLINES, strict=True):
        values = [statistics.median(_headline(runs, load, server)) for server in SERVERS]
        bars = axes.barh(SERVERS, values, color=_COLOURS)
        axes.bar_label(bars, list(map(_number, values)), padding=2, fontsize=9)
        better = "more" if load == "stream512" else "less"
        axes.set_title(f"{load}\n{_HEADLINES[load][2]}\n({better} is better)", fontsize=8.5)
        axes.set(xlim=(0, max(values) * 1.4), ylim=(len(SERVERS) - 0.4, -0.6), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    results: Runs = json.loads(Path("build/frontends.json").read_text())
    print_tables(results)
    draw_chart(results, Path("build/performance.png"))
    print("\nThe chart is build/performance.png.")
