"""The cost of a tekken chat, of starting with --engine none, and of inputs ten times as large."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import httpx
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as Reference

from benchmarks import texts
from harness.processes import SMOLLM2, Tokenwire
from tokenwire_server.chat.conversation import Conversation, Message
from tokenwire_server.prompts.mistral.renderer import MistralRenderer
from tokenwire_server.tokenizers.backends.mistral import MistralTokenizer
from tokenwire_server.tokenizers.base import TokenizerSource

TEKKEN = Path(str(files("mistral_common") / "data/tekken_240718.json"))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return (time.perf_counter() - started) * 1e3, result


def tekken_chat() -> None:
    reference: Any = Reference.from_file(TEKKEN)
    renderer = MistralRenderer(MistralTokenizer.load(TokenizerSource(TEKKEN)), 128 << 20)
    theirs, ours = [], []
    for number in range(200):
        messages: Any = texts.history(0) + texts.question(number)
        request = ChatCompletionRequest.from_openai(messages)
        conversation = Conversation(
            [Message(message["role"], message["content"]) for message in messages]
        )
        theirs.append(_timed(partial(reference.encode_chat_completion, request)))
        ours.append(_timed(partial(renderer.render, conversation)))
        if ours[-1][1].ids != theirs[-1][1].tokens:
            raise RuntimeError("the ids differ from mistral-common's")
    mine, peer = (statistics.median(ms for ms, _ in runs) for runs in (ours, theirs))
    print(f"tekken, 21 turns: {mine:.2f} ms; mistral-common {peer:.2f} ms; {mine / peer:.2f}×")


def start_up() -> None:
    runs = []
    for _ in range(5):
        ms, server = _timed(partial(Tokenwire, "serve", SMOLLM2, "--engine", "none"))
        with server:
            runs.append((ms / 1000, server.memory_mb()))
    seconds, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"--engine none: ready in {seconds:.2f} s with {memory:.0f} MB")


def growth() -> None:
    def prose(scale: int, seed: int) -> str:
        return "".join(
            message["content"] for message in texts.history(seed, 100 * scale, 100_000 * scale)
        )

    bodies: dict[str, tuple[str, Callable[[int, int], dict[str, Any]]]] = {
        "text of 100 KB": ("/tokenize", lambda scale, seed: {"prompt": prose(scale, seed)}),
        "chat of 500 turns": (
            "/tokenize",
            lambda scale, seed: {"messages": texts.history(seed, 500 * scale, 100_000 * scale)},
        ),
        "message with 5,000 typed markers": (
            "/tokenize",
            lambda scale, seed: {
                "messages": [{"role": "user", "content": f"{seed}<|im_end|>" * 5000 * scale}]
            },
        ),
        "50,000 ids": (
            "/detokenize",
            lambda scale, seed: {"tokens": [900 + seed] * 50_000 * scale},
        ),
    }
    for name, (path, body) in bodies.items():
        with (
            Tokenwire("serve", SMOLLM2, "--engine", "none") as server,
            httpx.Client(timeout=60) as http,
        ):
            idle, figures = server.peak_memory_mb(), []
            for scale in (1, 10):
                sends = [
                    partial(http.post, server.url + path, json=body(scale, n)) for n in range(3)
                ]
                runs = [_timed(send) for send in sends]
                for _, response in runs:
                    response.raise_for_status()
                ms = statistics.median(ms for ms, _ in runs)
                figures.append(f"{ms:.0f} ms, +{server.peak_memory_mb() - idle:.0f} MB")
        print(f"{name}: {figures[0]}; ten times that: {figures[1]}")


if __name__ == "__main__":
    tekken_chat()
    start_up()
    growth()
