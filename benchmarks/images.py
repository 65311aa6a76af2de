"""Front-end CPU for chats with images, beside `vllm serve`, on a paced core."""

import base64
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO

import numpy as np
from PIL import Image

from benchmarks.clients import Client, GrpcClient, Messages, RestClient, run_all
from harness import processes
from harness.processes import SMOLVLM, VLLM_WITHOUT_GPU, Process, VllmServe
from tokenwire_server.rpc import loop

RUNS, PEER = 3, "vllm serve"
_seeds = itertools.count()


def _new_photo() -> Messages:
    """A turn with a JPEG of one megapixel, whose 300 KB are about a photo's."""
    coarse = np.random.RandomState(next(_seeds)).randint(0, 256, (100, 100, 3), "uint8")
    Image.fromarray(coarse).resize((1000, 1000)).save(file := BytesIO(), "JPEG", quality=85)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "And this?"},
    ]
    return [{"role": "user", "content": parts}]


def _loads() -> dict[str, list[Messages]]:
    """The first chat of each load warms the server up, and is not measured."""
    answer = {"role": "assistant", "content": "A blur."}
    history = [message for _ in range(4) for message in (*_new_photo(), answer)]
    return {
        "four known images": [[*history, {"role": "user", "content": f"{n}?"}] for n in range(61)],
        "one new image": [_new_photo() for _ in range(21)],
    }


@contextmanager
def _front_end(name: str) -> Iterator[tuple[Process, dict[str, Callable[[], Client]]]]:
    if name == PEER:
        with (
            processes.running_paced_core() as (_, flags),
            VllmServe(SMOLVLM, *flags, env=VLLM_WITHOUT_GPU) as process,
        ):
            yield process, {PEER: partial(RestClient, process.url, SMOLVLM)}
        return
    with processes.on_paced_core(model=SMOLVLM) as (ours, _):
        rest, grpc = partial(RestClient, ours.url, SMOLVLM), partial(GrpcClient, ours.target)
        yield ours, {"tokenwire REST": rest, "tokenwire gRPC": grpc}


async def _cpu_ms(process: Process, make: Callable[[], Client], chats: list[Messages]) -> float:
    client = make()
    first, *rest = (client.prepare(chat, 1) for chat in chats)
    await client.stream(first)
    before = process.cpu_seconds()
    results = await run_all(client, rest, 2)
    spent = process.cpu_seconds() - before
    await client.close()
    if any(result.tokens != 1 for result in results):
        raise RuntimeError("a reply has the wrong number of tokens")
    return spent / len(rest) * 1000


def main() -> None:
    costs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _, server in itertools.product(range(RUNS), ("tokenwire", PEER)):
        with _front_end(server) as (process, transports):
            for name, make in transports.items():
                for load, chats in _loads().items():
                    costs[load][name].append(loop.run(_cpu_ms(process, make, chats)))
    for load, by_server in costs.items():
        for name, values in by_server.items():
            middle = statistics.median(values)
            ratio = middle / statistics.median(by_server[PEER])
            spread = f"{min(values):.1f}-{max(values):.1f}"
            print(f"{load}, {name}: {middle:.1f} ({spread}) CPU ms per request, {ratio:.2f}×")


if __name__ == "__main__":
    main()
