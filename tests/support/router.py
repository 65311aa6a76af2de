"""The real vllm-router, on loopback."""

from contextlib import contextmanager

from harness.processes import BIN, Endpoint, Process, free_port


@contextmanager
def vllm_router(*options):
    router, port = Endpoint(), free_port()
    router.url = f"http://127.0.0.1:{port}"
    command = (
        *(BIN / "vllm-router", "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--worker-startup-check-interval", 1, *options),
    )
    with Process(*command, env={"NO_PROXY": "*", "no_proxy": "*"}) as process:
        process.wait_until(lambda: router.status() == 200, "the router", 60)
        yield router
