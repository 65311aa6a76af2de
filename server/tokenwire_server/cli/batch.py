"""`tokenwire batch`: its progress and its summary."""

import asyncio
import sys
import time
from functools import partial

from rich import progress
from rich.console import Console

from tokenwire import AsyncAdmin, AsyncClient
from tokenwire_server.app.batch.job import Job, Tally
from tokenwire_server.app.batch.results import Results
from tokenwire_server.app.batch.sender import Sender
from tokenwire_server.app.serving.network import channel_credentials
from tokenwire_server.cli.settings import BatchSettings
from tokenwire_server.cli.terminal import connected, printable
from tokenwire_server.gateway import RemoteBackend
from tokenwire_server.intake.limits import CLIENT_TIMEOUT
from tokenwire_server.rpc import loop
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.metrics import HttpMetrics

_RESUME = "Run the same command again to do what is missing."
_SECONDS_BETWEEN_LINES = 10  # Where the output is a log, which cannot redraw a bar.


def batch(settings: BatchSettings) -> None:
    if not settings.input.is_file():
        problem = "is not a plain file" if settings.input.exists() else "does not exist"
        raise StartupError(f"{settings.input} {problem}.")
    with connected(settings) as client:
        client.list_models()
    try:
        with Results(settings.output) as results:
            job = Job(settings.input, results)
            try:
                loop.run(_run(job, settings))
            except StartupError as error:
                raise StartupError(f"{error} {_RESUME}") from None
            finally:
                _summarize(job.tally)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"A file cannot be read or written: {error}") from None
    except KeyboardInterrupt:
        _say(f"Stopped. {_RESUME}")
        sys.exit(130)
    if job.tally.failed:
        raise StartupError(f"{job.tally.failed:,} failed. Their errors are in {settings.output}.")


async def _run(job: Job, settings: BatchSettings) -> None:
    credentials = channel_credentials(settings)
    async with (
        AsyncClient(settings.target, credentials=credentials, connections="auto") as client,
        AsyncAdmin(settings.target, credentials=credentials) as admin,
    ):
        backend = RemoteBackend(client, admin, HttpMetrics(), CLIENT_TIMEOUT, waits_when_full=True)
        on_outage = partial(setattr, job.tally, "is_waiting_for_server")
        sender = Sender(backend, (settings.api_key or "").strip(), settings.wait, on_outage)
        showing = asyncio.create_task(_show_progress(job.tally))
        try:
            await job.run(sender, settings.concurrency)
        finally:
            showing.cancel()


async def _show_progress(tally: Tally) -> None:
    console, next_line, was_waiting = Console(stderr=True), 0.0, False
    columns = progress.BarColumn(), progress.TimeRemainingColumn(), "{task.description}"
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=tally.total, completed=tally.earlier)
        while True:
            done = tally.earlier + tally.answered + tally.failed
            status = f"{done:,} of {tally.total:,} done, {tally.failed:,} failed"
            status += ", waiting for the server" * tally.is_waiting_for_server
            bar.update(task, completed=done, description=status, refresh=True)
            is_due = time.monotonic() >= next_line or tally.is_waiting_for_server != was_waiting
            if is_due and not console.is_terminal:
                _say(status)
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            was_waiting = tally.is_waiting_for_server
            await asyncio.sleep(0.2)


def _summarize(tally: Tally) -> None:
    for error in tally.first_errors:
        _say(error)
    for name, count in tally.ignored.items():
        _say(f"The field {name} was not applied, in {count:,} of the lines.")
    if tally.others:
        others = "Earlier results that are not of this input"
        _say(f"{others} stay at the output's start: {tally.others:,}.")
    earlier = f" ({tally.earlier:,} of them earlier)" * bool(tally.earlier)
    _say(f"{tally.earlier + tally.answered:,} of {tally.total:,} answered{earlier}.")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
