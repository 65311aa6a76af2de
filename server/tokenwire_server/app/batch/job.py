"""The steps of a batch: see what is missing, send it a window at a time, and order the results."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tokenwire_server.app.batch.lines import Line, read_lines
from tokenwire_server.app.batch.results import Response, Result, Results
from tokenwire_server.app.batch.sender import Answer, Sender
from tokenwire_server.gateway.http import ignored
from tokenwire_server.startup import StartupError

_MOST_BYTES = 128 << 20  # Of the requests that are open.
_MOST_NAMED = 10
_LINES_IN_A_PASS = 256


@dataclass
class Tally:
    total: int = 0
    earlier: int = 0
    """The lines that earlier runs have answered."""
    others: int = 0
    """The results in the output that this input does not ask for."""
    answered: int = 0
    failed: int = 0
    first_errors: list[str] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)
    """How many lines had each field that was not applied."""
    is_waiting_for_server: bool = False


class Job:
    def __init__(self, source: Path, results: Results) -> None:
        """Reads both files, and changes nothing unless they belong together."""
        self._source = source
        self._results = results
        self.tally = tally = Tally()
        results.read_earlier()
        for line in read_lines(source):
            tally.total += 1
            tally.earlier += results.expect(line)
        tally.others = results.count_others()
        results.drop_leftovers()
        self._open = self._open_bytes = 0
        self._has_room = asyncio.Event()

    async def run(self, sender: Sender, concurrency: int) -> None:
        lines, has_changed = 0, False
        try:
            async with asyncio.TaskGroup() as group:
                for line in read_lines(self._source):
                    lines += 1
                    if has_changed := not self._results.was_expected(line):
                        break
                    if not line.number % _LINES_IN_A_PASS:
                        await asyncio.sleep(0)
                    if self._results.has(line):
                        continue
                    if problem := line.problem or self._repetition(line):
                        self._fail(line, None, "invalid_line", problem)
                        continue
                    self._open += 1
                    self._open_bytes += len(line.body)
                    group.create_task(self._answer(line, sender))
                    while self._open >= concurrency or self._open_bytes > _MOST_BYTES:
                        self._has_room.clear()
                        await self._has_room.wait()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._results.put_in_order()
        if has_changed or lines != self.tally.total:
            raise StartupError(f"{self._source} has changed while the batch ran.")

    def _repetition(self, line: Line) -> str:
        first = self._results.first_line_with(line.custom_id)
        return "" if first == line.number else f"custom_id: is also that of line {first}"

    async def _answer(self, line: Line, sender: Sender) -> None:
        self._record(line, await sender.send(line))
        self._open -= 1
        self._open_bytes -= len(line.body)
        self._has_room.set()

    def _record(self, line: Line, answer: Answer) -> None:
        body, tally = b"".join(answer.parts), self.tally
        request_id = answer.headers[b"x-request-id"].decode()
        response = Response(answer.status, request_id, msgspec.Raw(body))
        if answer.status != 200:
            error = msgspec.json.decode(body)["error"]
            self._fail(line, response, error["code"] or error["type"], error["message"])
            return
        self._results.add(line, Result(line.result_id, line.custom_id, response, None))
        tally.answered += 1
        for name in filter(None, answer.headers.get(ignored.HEADER, b"").decode().split(", ")):
            if name in tally.ignored or len(tally.ignored) < _MOST_NAMED:
                tally.ignored[name] += 1

    def _fail(self, line: Line, response: Response | None, code: str, problem: str) -> None:
        message = f"line {line.number}: {problem}"
        error = {"code": code, "message": message, "line": line.number}
        self._results.add(line, Result(line.result_id, line.custom_id, response, error))
        self.tally.failed += 1
        if len(self.tally.first_errors) < _MOST_NAMED:
            self.tally.first_errors.append(message)
