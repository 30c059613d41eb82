"""The memory and CPU time of all descendants of this process."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SET_CHILD_SUBREAPER = 36
_PAUSE = 0.2
_PSS_SHARE = 0.03  # of one core, at most


def adopt_orphans() -> None:
    """Become a subreaper, so that a process whose parent has exited is still measured and killed."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def cpu_seconds() -> float:
    """The CPU time of all descendants, including those that have exited."""
    total = os.times().children_user + os.times().children_system
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _megabytes(process: psutil.Process, file: str, key: str) -> float:
    with suppress(OSError, IndexError):  # it has ended
        return int(Path(f"/proc/{process.pid}/{file}").read_text().split(f"\n{key}:")[1].split()[0]) * 1024e-6
    return 0.0


class MemoryWatch:
    """Peak megabytes: PSS for all processes, which counts a shared page once, and RSS for the server's.

    Reading PSS walks the page tables, so it is read only when the total RSS, which is cheap, has a new peak.
    """

    def __init__(self, server: int) -> None:
        self.total = self.server = 0.0
        self._server = psutil.Process(server)
        self._resident = self._not_before = 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(_PAUSE):
            self._sample()
        self._not_before = 0.0  # timing is over, so a last sample costs nothing
        self._sample()

    def _sample(self) -> None:
        everyone = descendants()
        resident = {process: _megabytes(process, "status", "VmRSS") for process in everyone}
        with suppress(psutil.NoSuchProcess):
            family = [self._server, *self._server.children(recursive=True)]
            exact = _megabytes(self._server, "status", "VmHWM")  # the kernel's exact peak for one process
            self.server = max(self.server, exact, sum(resident.get(process, 0) for process in family))
        if sum(resident.values()) > 1.01 * self._resident and time.monotonic() > self._not_before:
            began = time.thread_time()
            self.total = max(self.total, sum(_megabytes(p, "smaps_rollup", "Pss") for p in everyone))
            self._resident = sum(resident.values())
            self._not_before = time.monotonic() + (time.thread_time() - began) / _PSS_SHARE
