"""The largest requests that the limits allow: what each costs, and whether others notice.

Each row gets a new server with a budget of 1 GiB. It is stopped at a cap on memory or time.
The rows that generate use the tests' scripted engine, as the paced core gives no logprobs.
"""

import json
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import grpc
import httpx

from benchmarks import texts
from harness.processes import ROOT, SMOLLM2, Tokenwire
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import Message

CAP_MB, CAP_SECONDS = 3000, 300
Send = Callable[[Tokenwire], str]
_HI = [{"role": "user", "content": "Hi"}]
_SCORED = {"messages": _HI, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@cache
def _prose() -> str:
    return "\n".join(message["content"] for n in range(50) for message in texts.history(n))


def _text(size: int) -> str:
    return (_prose() * (size // len(_prose()) + 1))[:size]


def _grpc(
    method: str,
    request: ChatRequest | pb.TokenizeRequest | pb.TokenizeChatRequest | pb.DetokenizeRequest,
) -> Send:
    data = request.SerializeToString()

    def send(server: Tokenwire) -> str:
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.target, options) as channel:
            try:
                rpc: Any = channel.unary_unary(f"/tokenwire.v1.{method}")
                rpc(data, timeout=CAP_SECONDS)
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    return send


def _rest(path: str, **body: object) -> Send:
    data = json.dumps(body).encode()

    def send(server: Tokenwire) -> str:
        with httpx.stream("POST", server.url + path, content=data, timeout=CAP_SECONDS) as response:
            for _ in response.iter_raw():
                pass
            return str(response.status_code)

    return send


def _stalled(tokens: int, server: Tokenwire) -> str:
    """Reads nothing until the generation is over, and then sees how the stream ends."""
    body = json.dumps({**_SCORED, "stream": True, "max_tokens": tokens}).encode()
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port or 0)) as connection:
        head = b"POST /v1/chat/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        connection.recv(1)
        while server.metric("tokenwire_sequences"):
            time.sleep(1)
        tail = b""
        while data := connection.recv(1 << 20):
            tail = (tail + data)[-1000:]
    return "200" if b"[DONE]" in tail else "cut off"


def _with_marker(size: int) -> list[Message]:
    return [Message(role="user", content=f"<|im_end|>{_text(size)}")]


class Row(NamedTuple):
    name: str
    size: int
    make: Callable[[int], Send]
    generates: bool = False


ROWS = [
    Row(
        "Tokenize with offsets and pieces, {:,} bytes",
        33_000_000,
        lambda size: _grpc(
            "TokenizerService/Tokenize",
            pb.TokenizeRequest(texts=[_text(size)], return_offsets=True, return_pieces=True),
        ),
    ),
    Row("/tokenize, {:,} bytes", 30_000_000, lambda size: _rest("/tokenize", prompt=_text(size))),
    Row(
        "TokenizeChat with a typed marker, {:,} bytes",
        20_000_000,
        lambda size: _grpc(
            "TokenizerService/TokenizeChat", pb.TokenizeChatRequest(messages=_with_marker(size))
        ),
    ),
    Row(
        "Chat with a typed marker, {:,} bytes",
        33_000_000,
        lambda size: _grpc("ChatService/Chat", ChatRequest(messages=_with_marker(size))),
        generates=True,
    ),
    Row(
        "Detokenize, {:,} ids",
        16_000_000,
        lambda size: _grpc(
            "TokenizerService/Detokenize",
            pb.DetokenizeRequest(sequences=[pb.TokenSequence(token_ids=[260, 1127] * (size // 2))]),
        ),
    ),
    Row(
        "Unary REST, n=128, 20 logprobs, {:,} tokens",
        1000,
        lambda size: _rest("/v1/chat/completions", **_SCORED, n=128, max_tokens=size),
        generates=True,
    ),
    Row(
        "A stream with 20 logprobs that nobody reads, {:,} tokens",
        100_000,
        lambda size: partial(_stalled, size),
        generates=True,
    ),
]


def _server(generates: bool) -> Tokenwire:
    command = ("serve", SMOLLM2, "--engine", "none", "--memory-budget-mib", 1024)
    if not generates:
        return Tokenwire(*command)
    env = {"PYTHONPATH": str(ROOT), "SCRIPTED_PACE": "0.001", "SCRIPTED_CONTEXT": str(1 << 17)}
    return Tokenwire(*command, env=env, program=(sys.executable, "-m", "tests.support.scripted"))


def _measure(server: Tokenwire, send: Send, count: int) -> str:
    with httpx.Client(base_url=server.url, timeout=60) as http, ThreadPoolExecutor(count) as pool:
        small = partial(http.post, "/tokenize", json={"messages": _HI})
        small().raise_for_status()
        idle, started, slowest = server.memory_mb(), time.monotonic(), 0.0
        calls = [pool.submit(send, server) for _ in range(count)]
        while not all(call.done() for call in calls):
            asked = time.monotonic()
            http.get("/health").raise_for_status()
            slowest = max(slowest, time.monotonic() - asked)
            small().raise_for_status()
            if server.memory_mb() > CAP_MB or asked - started > CAP_SECONDS:
                server.stop()
                return "over the cap | | |"
            time.sleep(0.02)
        seconds = time.monotonic() - started
    outcomes = Counter(call.result() for call in calls)
    summary = ", ".join(
        f"{n} {outcome}" if count > 1 else outcome for outcome, n in outcomes.most_common()
    )
    return f"{summary} | {server.peak_memory_mb() - idle:.0f} | {seconds:.1f} | {slowest:.2f}"


def main() -> None:
    print("| Request | Outcome | MB over idle | Seconds | Slowest `/health`, s |")
    print("|---|---|---|---|---|")
    for row in ROWS:
        if not row.name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        for size, count in ((row.size // 10, 1), (row.size, 1), (row.size, 8)):
            send = row.make(size)
            with _server(row.generates) as server:
                name = row.name.format(size) if count == 1 else f"{count} of those at once"
                print(f"| {name} | {_measure(server, send, count)} |", flush=True)


if __name__ == "__main__":
    main()
