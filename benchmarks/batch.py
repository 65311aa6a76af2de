"""`tokenwire batch` on a large file, with the server killed and started again halfway.

It prints the memory of both sides as the job goes on, and fails unless each line is answered once.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks import texts
from harness.processes import BIN, Process, free_port, on_paced_core

_TOKENS = 8


def _write_input(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            body = {"messages": texts.question(number), "max_tokens": _TOKENS, "ignore_eos": True}
            line = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def _watch(job: Process, server: Process, output: Path, goals: range) -> None:
    for goal in goals:
        while not output.exists() or output.read_bytes().count(b"\n") < goal:
            if job.popen.poll() is not None:
                raise RuntimeError(job.output)
            time.sleep(1)
        print(f"| {goal:,} | {job.memory_mb():.0f} | {server.memory_mb():.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100_000)
    count, port = parser.parse_args().lines, free_port()
    tenths = range(count // 10, count, count // 10)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        _write_input(source, count)
        command = BIN / "tokenwire", "batch", source, "-o", output, "--target", f"127.0.0.1:{port}"
        print("| Lines done | The command, MB | The server, MB |\n|---|---|---|")
        flags = (
            "--grpc-port",
            port,
            "--prompt-cache-mib",
            4,
        )  # A cache that fills looks like a leak.
        with on_paced_core(*flags) as (first, _), Process(*command) as job:
            started = time.monotonic()
            _watch(job, first, output, tenths[:5])
            first.popen.kill()
            with on_paced_core(*flags) as (second, _):
                _watch(job, second, output, tenths[5:])
                if job.popen.wait(600):
                    raise RuntimeError(job.output)
        answered = [
            (result["custom_id"], result["response"]["body"]["usage"]["completion_tokens"])
            for result in map(json.loads, output.read_bytes().splitlines())
        ]
    if answered != [(str(number), _TOKENS) for number in range(count)]:
        raise RuntimeError("the output does not have each line's answer once, in order")
    print(f"Each line was answered once, in {time.monotonic() - started:.0f} s with the restart.")


if __name__ == "__main__":
    main()
