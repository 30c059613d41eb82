"""File helpers: the user's folders, locks, digests, and atomic, durable writes."""

import gc
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from fedort.core.errors import InputError
from fedort.core.system import system

PARTIAL = ".partial"  # the suffix of anything still being written
_LINKED_FROM_BYTES = 2**24


def cache_folder() -> Path:
    """Where fedort keeps what it can make or fetch again."""
    return _user_folder("cache")


def state_folder() -> Path:
    """Where a client without a folder of its own keeps its state between rounds."""
    return _user_folder("state")


def _user_folder(kind: Literal["cache", "state"]) -> Path:
    chosen = os.environ.get(f"XDG_{kind.upper()}_HOME")
    return Path(chosen, "fedort") if chosen else system.user_folder(kind)


@contextmanager
def scratch_folder(prefix: str = "fedort-") -> Iterator[Path]:
    """A temporary folder, which is discarded afterwards."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    try:
        yield folder
    finally:
        discard_folder(folder)


def discard_folder(path: Path) -> None:
    """Delete as much of a folder as can be deleted. On Windows, a file that is still open stays."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        gc.collect()  # its holder may be a session that is no longer in use
        shutil.rmtree(path, ignore_errors=True)


def lock(path: Path, if_busy: str | None = None) -> IO[bytes]:
    """Take an exclusive lock, which lasts until the returned file is closed or the process ends.

    If another holds it, this waits, or raises InputError with the message `if_busy`.
    """
    file = path.open("ab")
    if not system.lock(file, wait=not if_busy):
        file.close()
        raise InputError(if_busy)
    return file


def is_locked(path: Path) -> bool:
    """Whether some process holds the `lock` on this file."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not system.lock(file, to_probe=True)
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


def remove(path: Path) -> None:
    """Delete a file, if there is one."""
    system.patiently(lambda: path.unlink(missing_ok=True))


def remove_folder(path: Path) -> None:
    """Delete a folder and all that it holds, if there is one."""
    if path.exists():
        system.patiently(lambda: shutil.rmtree(path))


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file atomically: it appears whole and synced to disk, or not at all."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        remove(partial)  # a leftover would keep its own mode
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if not mode & 0o077:
                system.enforce_private_mode(partial)
            yield file
            file.flush()
            system.flush(file.fileno())
        system.rename(partial, path)
        system.sync(path.parent)
    finally:
        remove(partial)


def share_file(source: Path, target: Path) -> None:
    """Copy a file that is never changed. A large one gets a hard link instead, where that is possible."""
    if system.CAN_MOVE_OPEN_FILES and source.stat().st_size >= _LINKED_FROM_BYTES:
        with suppress(OSError):
            target.hardlink_to(source)
            return
    shutil.copyfile(source, target)
