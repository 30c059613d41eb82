"""The calls for Linux and macOS. Each docstring here also says what `windows.py` must do."""

# ruff: noqa: E402

import sys

assert sys.platform != "win32"  # which also has mypy pass over this file there

import errno
import fcntl
import mmap
import os
import resource
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypeVar

T = TypeVar("T")

PipeEnd: TypeAlias = Connection  # what `multiprocessing.Pipe` makes. A child opens one by its `fileno`
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
CLOSED_PIPE = errno.EPIPE  # from writing to a pipe whose reader has gone
OUTPUT_ENCODING: str | None = None  # of stdout and stderr, if not the locale's
MOST_WORKERS = sys.maxsize
CAN_MOVE_OPEN_FILES = True  # whether an open file, its folder or a hard link to it can be renamed or deleted
MOST_SELECTED = sys.maxsize  # sockets that an event loop can watch
HAS_DEVICE_NAMES = False  # whether names such as NUL stand for devices in every folder
REUSE_ADDRESS = True  # whether a server needs SO_REUSEADDR to take its port again at once

_XDG_DEFAULTS = {"cache": "~/.cache", "state": "~/.local/state"}
_FULL_SYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)
_MANY_FILES = 2**20


def quote(word: str) -> str:
    """A word of a command, as the user must type it."""
    return shlex.quote(word)


def user_folder(kind: Literal["cache", "state"]) -> Path:
    """fedort's default folder of this kind."""
    # Not platformdirs, which would leave existing state behind: it has other folders on macOS, and raises
    # for an account without a home, as Path.expanduser does.
    return Path(os.path.expanduser(_XDG_DEFAULTS[kind]), "fedort")  # noqa: PTH111


def lock(file: IO[bytes], wait: bool = False, to_probe: bool = False) -> bool:
    """Lock a file until it is closed. False if another holds it."""
    # Every release must use flock on the same file to exclude the others.
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if to_probe else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def remove_lock(file: IO[bytes]) -> None:
    """Release a lock and delete its file, without ever deleting one that another process holds."""
    with file:
        Path(file.name).unlink(missing_ok=True)


def flush(descriptor: int) -> None:
    """Make what was written to an open file survive a power cut."""
    if _FULL_SYNC is not None:  # macOS, whose fsync leaves it in the drive's cache
        try:
            fcntl.fcntl(descriptor, _FULL_SYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as network shares answer
                raise
    os.fsync(descriptor)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Move a file over another atomically, or a folder to a new name. It is durable after a `sync`."""
    source.replace(target)


def patiently(action: Callable[[], T]) -> T:
    """Do something with a file that another process may be using. Here that never gets in the way."""
    return action()


def enforce_private_mode(path: Path) -> None:
    """Keep other users out of a file or folder whose mode says so. Here the mode itself does."""


def advice_on(error: OSError) -> str:
    """A likely cause that an error about a file does not name, to be appended to its message."""
    return ""


def open_file_limit() -> int:
    """How many files this process may have open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_open_file_limit() -> None:
    """Raise it as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS calls the hard limit infinite, and refuses more than its kern.maxfilesperproc.
    wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else hard
    while wanted > soft >= 0:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except (ValueError, OSError):
            wanted //= 2


def open_file_advice() -> str:
    """What the limit is, and how to raise it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    where = "NumberOfFiles in a launchd job" if sys.platform == "darwin" else "LimitNOFILE in a systemd unit"
    how = "as root " * (soft == hard) + f"with ulimit -n, or with {where}"
    return f"this process may have only {soft} files and sockets open. Raise that limit {how}"


def private_memory(size: int) -> mmap.mmap:
    """Zeroed memory of this process's own."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def drop_pages(mapping: mmap.mmap) -> None:
    """Give up the pages of a mapped file that have been read."""
    mapping.madvise(mmap.MADV_DONTNEED)


class SharedMemory:
    """Memory that child processes map too. However they all end, none is left behind.

    A child must inherit its `handles`, and then finds it by its `name`. Here it is a file in no folder.
    """

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("fedort")
        else:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        self.name, self.handles = str(self._descriptor), [self._descriptor]

    def allocate(self, size: int) -> mmap.mmap:
        os.ftruncate(self._descriptor, size)
        return self.attach(self.name, size)

    @staticmethod
    def attach(name: str, size: int) -> mmap.mmap:
        return mmap.mmap(int(name), size)

    def close(self) -> None:
        os.close(self._descriptor)


def start_python(
    arguments: Sequence[str], handles: Sequence[int], environment: dict[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    """Start this interpreter as a child that inherits only these handles, and that Ctrl-C does not reach."""
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=environment, pass_fds=handles, process_group=0, **streams)


def wait_until_input_closes() -> None:
    """Block this thread until the pipe that is the standard input has no writer."""
    os.read(0, 1)


class Alarm:
    """Calls a handler in the main thread at intervals, from `start` until `stop`."""

    def __init__(self, handler: Callable[[], None], seconds: float) -> None:
        self._seconds = seconds
        signal.signal(signal.SIGALRM, lambda *_: handler())

    def start(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._seconds, self._seconds)

    def stop(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
