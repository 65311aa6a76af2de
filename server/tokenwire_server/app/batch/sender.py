"""Sends one line to the server, and waits out a full queue or a restart.

The line goes through the REST gateway's own routes, in this process and with no socket. So a body
means here what it would mean there.
"""

import asyncio
import random
import sys
import time
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from tokenwire_server.app.batch.lines import Line
from tokenwire_server.gateway import Gateway, RemoteBackend, open_store
from tokenwire_server.gateway.http.outlet import OUTLET
from tokenwire_server.intake.limits import CLIENT_TIMEOUT
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.metrics import HttpMetrics

_LOOK_SECONDS = 0.25
_MOST_FAILURES = 8  # A line that brings the server down must not do so for ever.


@dataclass
class Answer:
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    parts: list[bytes] = field(default_factory=list)

    async def receive(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], dict(message["headers"])
        else:
            self.parts.append(message["body"])


class Sender:
    def __init__(
        self, backend: RemoteBackend, key: str, wait: float, on_outage: Callable[[bool], None]
    ) -> None:
        """`on_outage` hears when the server goes, and when it is back."""
        self._backend = backend
        self._gateway = Gateway(
            backend,
            HttpMetrics(),
            store=open_store("none"),
            budget=Budget(sys.maxsize),
            client_timeout=CLIENT_TIMEOUT,
        )
        self._headers = [(b"authorization", f"Bearer {key}".encode())] if key else []
        self._wait = wait
        self._on_outage = on_outage
        self._outage: asyncio.Task[None] | None = None

    async def send(self, line: Line) -> Answer:
        failures = 0
        while True:
            answer = await self._post(line)
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError  # The gateway has turned it into an answer.
            if answer.status == 401:
                raise StartupError("The server no longer takes the key.")
            if answer.status == 429:
                delay = float(answer.headers.get(b"retry-after", 1))
                await asyncio.sleep(delay * random.uniform(1, 2))
            elif answer.status == 503 and (failures := failures + 1) < _MOST_FAILURES:
                await asyncio.sleep(_LOOK_SECONDS * failures)
                if not self._outage or self._outage.done():
                    self._outage = asyncio.create_task(self._until_ready())
                await self._outage
            else:
                return answer

    async def _until_ready(self) -> None:
        deadline = time.monotonic() + self._wait
        while not (await self._backend.health())[1]:
            self._on_outage(True)
            if time.monotonic() >= deadline:
                raise StartupError(f"The server has not been ready for {self._wait:g} s (--wait).")
            await asyncio.sleep(_LOOK_SECONDS)
        self._on_outage(False)

    async def _post(self, line: Line) -> Answer:
        answer, unread = Answer(), [{"type": "http.request", "body": line.body}]

        async def receive() -> Any:
            return unread.pop() if unread else await asyncio.Future()

        scope = {"method": "POST", "path": line.url, "query_string": b"", "headers": self._headers}
        await self._gateway({**scope, OUTLET: None}, receive, answer.receive)
        return answer
