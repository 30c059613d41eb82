"""The calls for Windows. `posix.py` says what each does, and the comments here say why it differs."""

# ruff: noqa: E402

import sys

assert sys.platform == "win32"  # which also has mypy pass over this file elsewhere

import _thread
import _winapi
import ctypes
import errno
import gc
import mmap
import msvcrt
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import wintypes
from multiprocessing.connection import PipeConnection
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypeVar

import platformdirs

T = TypeVar("T")

PipeEnd: TypeAlias = PipeConnection
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK
CLOSED_PIPE = errno.EINVAL
# A log file would be in the ANSI code page, which lacks ε and most scripts. A console takes UTF-8 already.
OUTPUT_ENCODING: str | None = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
MOST_WORKERS = 60  # one wait takes at most 63 handles, some of them Python's own
CAN_MOVE_OPEN_FILES = False
MOST_SELECTED = 450  # select() fails beyond 512, and some dozens are accepted at once
HAS_DEVICE_NAMES = True
REUSE_ADDRESS = False  # which here would let a second server bind the same port

_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.05
_LOCKED_BYTE = 2**30  # far past the end, since a lock also bars reading, and so copying the folder
_MAX_PATH = 248  # for a folder, and 260 for a file
_MOST_FILES = 8192  # of the C runtime
_REPLACE_EXISTING, _WRITE_THROUGH = 0x1, 0x8
# Full access for the system, the administrators and the owner, as Python's mkdir gives for mode 0o700.
_PRIVATE = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"
_DACL = 0x4

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


def quote(word: str) -> str:
    return subprocess.list2cmdline([word])


def user_folder(kind: Literal["cache", "state"]) -> Path:
    folder = platformdirs.user_cache_path if kind == "cache" else platformdirs.user_state_path
    return folder("fedort", appauthor=False)


def lock(file: IO[bytes], wait: bool = False, to_probe: bool = False) -> bool:
    # Not filelock, which locks the first byte. The call's own way of waiting gives up after ten seconds.
    file.seek(_LOCKED_BYTE)
    while True:
        with suppress(PermissionError):
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            return True
        if not wait:
            return False
        time.sleep(_POLL_SECONDS)


def remove_lock(file: IO[bytes]) -> None:
    file.close()  # an open file cannot be deleted, so neither can one that another process has locked since
    with suppress(PermissionError):
        Path(file.name).unlink(missing_ok=True)


def flush(descriptor: int) -> None:
    os.fsync(descriptor)


def sync(path: Path) -> None:
    if not path.is_dir():  # a folder cannot be opened, so `rename` writes through instead
        with patiently(lambda: path.open("r+b")) as file:  # only a writer may flush
            flush(file.fileno())


def rename(source: Path, target: Path) -> None:
    def move() -> None:
        if not _kernel32.MoveFileExW(str(source), str(target), _REPLACE_EXISTING | _WRITE_THROUGH):
            raise _error(ctypes.get_last_error(), target)

    patiently(move)


def patiently(action: Callable[[], T]) -> T:
    # An open file cannot be replaced or deleted, nor opened while that is being done. Readers and virus
    # scanners soon let go.
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        if pause == _POLL_SECONDS:
            gc.collect()  # the holder may be a discarded session of our own
        time.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS)
    return action()


def enforce_private_mode(path: Path) -> None:
    descriptor = wintypes.LPVOID()
    parse = _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    if not parse(_PRIVATE, 1, ctypes.byref(descriptor), None):
        raise _error(ctypes.get_last_error(), path)
    try:
        for each in path, *path.rglob("*"):  # a closed folder does not guard the files that it had before
            if not _advapi32.SetFileSecurityW(str(each), _DACL, descriptor):
                raise _error(ctypes.get_last_error(), each)
    finally:
        _kernel32.LocalFree(descriptor)


def advice_on(error: OSError) -> str:
    if not isinstance(error.filename, str | Path):
        return ""
    if isinstance(error, PermissionError):
        return "; another program may have it open"
    if isinstance(error, FileNotFoundError) and len(str(Path(error.filename).absolute())) >= _MAX_PATH:
        return "; the path may be too long for Windows. Choose a shorter one, or set LongPathsEnabled"
    return ""


def open_file_limit() -> int:
    return _MOST_FILES


def raise_open_file_limit() -> None:
    """The limit is fixed."""


def open_file_advice() -> str:
    return f"a process on Windows may have only {_MOST_FILES} files open"


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def drop_pages(mapping: mmap.mmap) -> None:
    """Windows has no madvise, and takes such pages back when it needs them."""


class SharedMemory:
    """A named section, which Windows frees with its last handle."""

    def __init__(self) -> None:
        self.name, self.handles = f"fedort-{secrets.token_hex(16)}", list[int]()

    def allocate(self, size: int) -> mmap.mmap:
        return self.attach(self.name, size)

    @staticmethod
    def attach(name: str, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, name)

    def close(self) -> None:
        """The mappings hold the only handles."""


def start_python(
    arguments: Sequence[str], handles: Sequence[int], environment: dict[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    # A virtual environment's python.exe only launches the real one, which is what we must wait for and
    # kill. So we do the launcher's job, as multiprocessing does.
    python = vars(sys)["_base_executable"]
    if python != sys.executable:
        environment = environment | {"__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen(
        [python, *arguments],
        env=environment,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        **streams,
    )


def wait_until_input_closes() -> None:
    # A pending read would block every other call on the handle, and loading a DLL makes some.
    with suppress(OSError):
        while True:
            _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
            time.sleep(_POLL_SECONDS)


class Alarm:
    """There is no timer signal, so a thread feigns one that nothing else sends."""

    def __init__(self, handler: Callable[[], None], seconds: float) -> None:
        self._seconds, self._is_set = seconds, False
        signal.signal(signal.SIGABRT, lambda *_: handler() if self._is_set else None)

    def start(self) -> None:
        if not self._is_set:
            self._is_set = True
            _thread.start_new_thread(self._ring, ())  # `threading` takes locks, which a handler must not

    def stop(self) -> None:
        self._is_set = False

    def _ring(self) -> None:
        while self._is_set:
            time.sleep(self._seconds)
            _thread.interrupt_main(signal.SIGABRT)


def _error(code: int, path: Path) -> OSError:
    return OSError(0, ctypes.FormatError(code).rstrip("."), str(path), code)
