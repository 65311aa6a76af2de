"""Keeps vLLM's processes running while the server drains.

Ctrl-C and systemd signal every process of the server at once, and vLLM's would exit under the open
calls. So they are started with SIGINT and SIGTERM blocked, which they and their own children
inherit. A plug-in that vLLM loads in each of them then lets through only its parent's signals,
which is how vLLM stops them. One that does not load it is killed by vLLM after a few seconds.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_MARKER_VARIABLE = "_TOKENWIRE_SHIELDS_ENGINE"


@contextmanager
def shielding_children() -> Iterator[None]:
    """Applies to the processes that this thread starts meanwhile."""
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal.
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    os.environ[_MARKER_VARIABLE] = "1"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only_parent() -> None:
    """The plug-in. It does nothing in a process that was not started by a Tokenwire server."""
    parent = multiprocessing.parent_process()
    if not (
        parent
        and _MARKER_VARIABLE in os.environ
        and threading.current_thread() is threading.main_thread()
    ):
        return
    # Only the main thread may unblock its own signals, so a spare signal asks it to.
    main_thread, spare_signal = threading.get_ident(), signal.SIGRTMIN

    def stop(*_: object) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        signal.raise_signal(signal.SIGTERM)

    def wait_for_parent() -> None:
        # A parent that has died counts too, so that no orphan is left holding a GPU.
        while os.getppid() == parent.pid:
            if (sent := signal.sigtimedwait(_STOP_SIGNALS, 1)) and sent.si_pid == parent.pid:
                break
        signal.pthread_kill(main_thread, spare_signal)

    signal.signal(spare_signal, stop)
    threading.Thread(target=wait_for_parent, name="stop-signals", daemon=True).start()
