"""Child processes that never outlive their parent, however it ends."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO

from fedort.core.system import system

_CRASHES = 0xC0000000  # Windows' statuses from here on, such as 0xC0000005 for a bad address


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spawn(
    module: str, arguments: Sequence[object], files: Sequence[int] = (), errors: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start a module as a child process. The module must call `follow_parent`.

    Unlike multiprocessing, this neither forks a threaded process nor runs the user's script again.
    The child has its own process group, so Ctrl-C reaches the parent alone. It inherits `files`, which are
    descriptors, or on Windows handles.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry),
        "PYTHONIOENCODING": "utf-8",  # in which `errors` is read
        "OPENBLAS_NUM_THREADS": "1",
        # glibc would give freed arrays back to the system, and the next ones would fault in page by page.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**26),
    }
    return system.start_python(
        ["-P", "-m", module, *map(str, arguments)],
        files,
        environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=errors,
    )


def follow_parent() -> None:
    """Make this child process exit when its parent does, which closes the child's standard input."""

    def watch() -> None:
        system.wait_until_input_closes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def reap(process: subprocess.Popen[bytes]) -> None:
    """Kill a child process, and wait for it."""
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()


def cause_of_death(process: subprocess.Popen[bytes]) -> str:
    """How a child process ended, for a message."""
    if (code := process.wait()) >= _CRASHES:
        return f"crashed with status 0x{code:X}"
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
