"""Runs blocking work on a daemon thread, so that signals and probes are answered meanwhile."""

import asyncio
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn, TypeVar

from tokenwire_server.checkpoint.views import remove_views
from tokenwire_server.startup import StartupError

_Result = TypeVar("_Result")


def in_background(work: Callable[[], _Result]) -> asyncio.Future[_Result]:
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except SystemExit as exit:
            result.set_exception(StartupError(f"Loading ended with exit status {exit.code}."))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(result)


def end_children() -> None:
    for child in multiprocessing.active_children():
        child.terminate()
        child.join(5)
        child.kill()


def abandon_loading() -> NoReturn:
    """Ends the process at once. A load cannot be interrupted, and a normal exit would wait."""
    end_children()
    remove_views()
    sys.stderr.flush()
    os._exit(0)
