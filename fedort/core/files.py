"""File helpers: the user's folders, locks, digests, and atomic, durable writes."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fedort.core.errors import InputError

PARTIAL = ".partial"  # the suffix of anything still being written
_LINKED_FROM_BYTES = 2**24


def cache_folder() -> Path:
    """Where fedort keeps what it can make or fetch again."""
    return _user_folder("XDG_CACHE_HOME", "~/.cache")


def state_folder() -> Path:
    """Where a client without a folder of its own keeps its state between rounds."""
    return _user_folder("XDG_STATE_HOME", "~/.local/state")


def _user_folder(variable: str, default: str) -> Path:
    # Not platformdirs, which would leave existing state behind: it has other folders on macOS, ignores a
    # relative XDG path, and raises for an account without a home, as Path.expanduser does.
    return Path(os.environ.get(variable) or os.path.expanduser(default), "fedort")  # noqa: PTH111


def lock(path: Path, if_busy: str | None = None) -> IO[bytes]:
    """Take an exclusive lock, which lasts until the returned file is closed or the process ends.

    If another holds it, this waits, or raises InputError with the message `if_busy`.
    """
    # Every release must use flock on the same file to exclude the others. That is one call, which filelock
    # would only wrap.
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_busy else 0))
    except BlockingIOError:
        file.close()
        raise InputError(if_busy) from None
    return file


def is_locked(path: Path) -> bool:
    """Whether some process holds the `lock` on this file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def stamp(path: Path) -> tuple[int, ...]:
    """A value that changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


def file_digest(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file atomically: it appears whole and synced to disk, or not at all."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # a leftover would keep its own mode
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def share_file(source: Path, target: Path) -> None:
    """Copy a file that is never changed. A large one gets a hard link instead, where that is possible."""
    if source.stat().st_size >= _LINKED_FROM_BYTES:
        with suppress(OSError):
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
