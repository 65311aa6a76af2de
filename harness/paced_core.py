"""A stand-in for vLLM's engine-core process that replays tokens at a GPU's pace.

It lets front ends be run and measured on equal work with no GPU and no weights, and is never a
way to serve. Every step gives each running request one token, until its max_tokens.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from tokenizers import Tokenizer

REPLY = (
    "A lighthouse keeper checks the lamp at dusk, notes the wind (14 knots, north-west) and "
    'writes:\n```python\nlog.append({"visibility": 3.5, "café": True})\n```\n'
    "Then the fog rolls in 🌫 again. "
)
_ADD, _ABORT, _UTILITY = b"\x00", b"\x01", b"\x03"
_FINISHED_BY_LENGTH = 1
_UTILITY_ANSWERS = {
    "get_supported_tasks": ["generate"],
    "is_sleeping": False,
    "is_inference_ready": True,
    "check_health_generate": "ok",
    "reset_prefix_cache": True,
    "add_lora": True,
    "remove_lora": True,
}
_READY = {
    "num_gpu_blocks": 1_000_000, "block_size": 16,
    "dp_stats_address": None, "dtype": "bfloat16", "vllm_version": "0", "world_size": 1,
    "data_parallel_size": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1,
    "decode_context_parallel_size": 1, "data_parallel_rank": 0, "max_num_seqs": 4096,
    "max_num_batched_tokens": 65536, "instance_id": "paced", "supports_lora": False, "max_loras": 0,
}  # fmt: skip
_pack, _unpack = msgspec.msgpack.encode, msgspec.msgpack.decode


def front_end_flags(port: int) -> list[str]:
    """The vLLM flags that make a front end wait for a core in another process."""
    return [
        *("--data-parallel-size", "1", "--data-parallel-size-local", "0"),
        *("--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(port)),
    ]


@dataclass
class _Request:
    tokens_left: int
    source: Iterator[int]
    unreported_prompt_length: int
    silent_steps: int
    front_end: int


class Core:
    def __init__(
        self, port: int, tokens: list[int], prefill_chunk: int, context_length: int
    ) -> None:
        """With a `prefill_chunk`, a prompt takes one step without output for each whole chunk."""
        import zmq

        context = zmq.Context()

        def connect(kind: int, address: str) -> Any:
            socket = context.socket(kind)
            socket.set_hwm(0)
            if kind == zmq.DEALER:
                socket.identity = b"\x00\x00"
            socket.connect(address)
            return socket

        self._handshake = connect(zmq.DEALER, f"tcp://127.0.0.1:{port}")
        self._handshake.send(_pack({"status": "HELLO", "local": False, "headless": True}))
        addresses = _unpack(self._handshake.recv())["addresses"]
        self._inboxes = [connect(zmq.DEALER, address) for address in addresses["inputs"]]
        self._outboxes = [connect(zmq.PUSH, address) for address in addresses["outputs"]]
        self._poller = zmq.Poller()
        for inbox in self._inboxes:
            inbox.send(_pack(_READY | {"max_model_len": context_length}))
            self._poller.register(inbox, zmq.POLLIN)
        self._handshake.send(_pack({"status": "READY", "local": False, "headless": True}))
        self._tokens = tokens
        self._prefill_chunk = prefill_chunk
        self._running: dict[str, _Request] = {}
        self._is_paused = False

    def run(self, step_seconds: float) -> None:
        due = 0.0
        while True:
            wait_ms = max(0.0, due - time.monotonic()) * 1000 if self._has_work else None
            while ready := self._poller.poll(wait_ms):
                for inbox, _ in ready:
                    self._receive(self._inboxes.index(inbox))
                wait_ms = 0
            if self._has_work and time.monotonic() >= due:
                due = time.monotonic() + step_seconds
                self._step()

    @property
    def _has_work(self) -> bool:
        return bool(self._running) and not self._is_paused

    def _receive(self, front_end: int) -> None:
        kind, payload, *_ = self._inboxes[front_end].recv_multipart()
        message = _unpack(payload)
        if kind == _ADD:
            prompt = message[1]  # A list of ids, or (dtype, shape, data) in newer releases.
            length = prompt[1][0] if isinstance(prompt[0], str) else len(prompt)
            limit = message[3].get("max_tokens", 16)
            silent = length // self._prefill_chunk if self._prefill_chunk else 0
            self._running[message[0]] = _Request(
                limit, itertools.cycle(self._tokens), length, silent, front_end
            )
        elif kind == _ABORT:
            for request_id in message:
                if self._running.pop(request_id, None):
                    print("aborted", request_id, flush=True)
        elif kind == _UTILITY:
            if message[2] in ("pause_scheduler", "resume_scheduler"):
                self._is_paused = message[2] == "pause_scheduler"
            answer = [message[1], None, [None, _UTILITY_ANSWERS.get(message[2])]]
            self._send(front_end, utility=answer)

    def _step(self) -> None:
        outputs: defaultdict[int, list[Any]] = defaultdict(list)
        finished: defaultdict[int, list[str]] = defaultdict(list)
        for request_id, request in self._running.items():
            if request.silent_steps:
                request.silent_steps -= 1
                continue
            request.tokens_left -= 1
            output: list[Any] = [request_id, [next(request.source)], None, None, None]
            if not request.tokens_left:
                output[4] = _FINISHED_BY_LENGTH
                finished[request.front_end].append(request_id)
            if length := request.unreported_prompt_length:
                output += [None] * 5 + [
                    {"num_prompt_tokens": length, "num_computed_tokens": length}
                ]
                request.unreported_prompt_length = 0
            outputs[request.front_end].append(output)
        for request_id in itertools.chain(*finished.values()):
            del self._running[request_id]
        for front_end in outputs or [0]:
            self._send(front_end, outputs.get(front_end, ()), finished=finished.get(front_end))

    def _send(
        self, front_end: int, outputs: Any = (), utility: Any = None, finished: Any = None
    ) -> None:
        # Like a real core, it reports a step without tokens by its statistics alone.
        stats = None if outputs or utility else {"num_running_reqs": len(self._running)}
        self._outboxes[front_end].send(
            _pack([0, outputs, stats, time.monotonic(), utility, finished])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer_json")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-ms", type=float, default=20.0)
    parser.add_argument("--prefill-chunk", type=int, default=0)
    parser.add_argument("--context-length", type=int, default=8192)
    parser.add_argument("--reply", default=REPLY)
    args = parser.parse_args()
    tokens = Tokenizer.from_file(args.tokenizer_json).encode(args.reply).ids
    Core(args.port, tokens, args.prefill_chunk, args.context_length).run(args.step_ms / 1000)


if __name__ == "__main__":
    main()
