"""Notices that the engine is compiling kernels, during which it takes no step."""

from contextlib import suppress

import psutil


class CompilerWatch:
    """Looks for the programs that Triton, FlashInfer and torch start, such as nvcc and ptxas.

    The engine's own CPU time would tell nothing, since one that waits on a hung GPU spins too.
    """

    def __init__(self, root_pid: int) -> None:
        """The engine's processes are those below `root_pid` now."""
        self._root = psutil.Process(root_pid)
        self._lasting = set(self._root.children(recursive=True))
        self._seconds = self._compilers_seconds()

    def has_worked(self) -> bool:
        """Whether a compiler has used the CPU since the last call. It blocks."""
        before, self._seconds = self._seconds, self._compilers_seconds()
        return self._seconds != before

    def _compilers_seconds(self) -> float:
        total = 0.0
        for process in self._root.children(recursive=True):
            with suppress(psutil.Error):
                times = process.cpu_times()
                total += times.children_user + times.children_system  # Those that have ended.
                if process not in self._lasting:
                    total += times.user + times.system
        return total
