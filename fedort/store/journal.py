"""A run's folder, as the one process that writes it sees it.

A round is first committed (its checkpoint appears, whole) and then recorded (its line of metrics is
appended). A crash between the two leaves a checkpoint that the next process records.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from fedort.core.errors import InputError
from fedort.core.files import PARTIAL, replacing, sync
from fedort.core.messages import Checkpoint, Metrics
from fedort.store.checkpoints import Checkpoints
from fedort.store.documents import read_document, write_document
from fedort.store.run import (
    BUNDLE,
    CLIENTS,
    FORMAT,
    HEADER,
    LABELS,
    METRICS,
    ROUNDS,
    UNMASKING,
    Header,
    is_run,
    read_header,
    read_metrics,
)

LOCK = "lock"
_STAGED_BUNDLE = BUNDLE + PARTIAL
_OWN_FILES = {LOCK, BUNDLE, _STAGED_BUNDLE, HEADER + PARTIAL}


class _Unmasking(msgspec.Struct):
    round: int
    survivors: tuple[str, ...]
    format: int = FORMAT


class Journal:
    """Holds the folder's lock until closed. A new folder is removed again if the run never starts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staged_bundle = folder / _STAGED_BUNDLE
        self._checkpoints = Checkpoints(folder / ROUNDS)
        self._made = [path for path in (folder, *folder.parents) if not path.exists()]
        self._lock = self._claim()
        try:
            self.header = read_header(folder) if is_run(folder) else None
            self.recorded = len(read_metrics(folder))
            self._kept = self._checkpoints.rounds()
            if self.committed and self.header is None:
                raise InputError(f"{folder}: {HEADER} is missing, so the run cannot go on; restore it")
            if self.committed not in (self.recorded, self.recorded + 1):
                raise InputError(
                    f"{folder}: {METRICS} ends at round {self.recorded} and the checkpoints at round "
                    f"{self.committed}, so the run cannot go on; restore the missing files"
                )
            shutil.rmtree(self.staged_bundle, ignore_errors=True)
        except BaseException:
            os.close(self._lock)
            raise

    @property
    def committed(self) -> int:
        return self._kept[-1] if self._kept else 0

    def start(self, header: Header) -> None:
        """Make the folder a run, or pick one up. A staged bundle takes the place of any other."""
        if self.staged_bundle.exists():
            (self.folder / HEADER).unlink(missing_ok=True)
            for name in (BUNDLE, CLIENTS):
                shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / LABELS).unlink(missing_ok=True)
            for path in [*self.staged_bundle.iterdir(), self.staged_bundle]:
                sync(path)
            self.staged_bundle.rename(self.folder / BUNDLE)
        write_document(self.folder / HEADER, header)
        self.header = header
        self._checkpoints.folder.mkdir(exist_ok=True)
        for leftover in self._checkpoints.folder.glob(f"*{PARTIAL}"):
            leftover.unlink()
        with (self.folder / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        sync(self.folder)

    def pin(self, survivors: Collection[str]) -> None:
        """Note whose secure sum the next round is, before any share is asked for."""
        write_document(self.folder / UNMASKING, _Unmasking(self.committed + 1, tuple(survivors)))

    def pinned(self) -> tuple[str, ...]:
        if not (path := self.folder / UNMASKING).exists():
            return ()
        last = read_document(path, _Unmasking, FORMAT, "run")
        return last.survivors if last.round > self.committed else ()

    def commit(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.write(checkpoint)
        self._kept.append(checkpoint.round)

    def discard(self) -> None:
        """Take back the round that was committed and not yet recorded."""
        self._checkpoints.remove(self._kept.pop())

    def record(self, metrics: Metrics) -> None:
        with (self.folder / METRICS).open("ab") as file:
            file.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.recorded += 1

    def rewrite_metrics(self, lines: list[Metrics]) -> None:
        with replacing(self.folder / METRICS) as file:
            file.writelines(json.dumps(line, allow_nan=False).encode() + b"\n" for line in lines)

    def prune(self, newest: int, spared: Collection[int | None]) -> None:
        for number in self._kept[:-newest]:
            if number not in spared:
                self._checkpoints.remove(number)
                self._kept.remove(number)

    def write_label_counts(self, counts: dict[str, list[int]]) -> None:
        with replacing(self.folder / LABELS) as file:
            file.write(json.dumps(counts).encode())

    def close(self) -> None:
        shutil.rmtree(self.staged_bundle, ignore_errors=True)
        if self.header is None:
            shutil.rmtree(self.folder / BUNDLE, ignore_errors=True)
            (self.folder / LOCK).unlink(missing_ok=True)
            with suppress(OSError):  # someone else has put files there meanwhile
                for path in self._made:
                    path.rmdir()
        os.close(self._lock)

    def _claim(self) -> int:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: this is a file, and a run needs a folder")
        if folder.is_dir() and not is_run(folder):
            names = {path.name for path in folder.iterdir()}
            # With our lock among them, these are what a crash during set-up left.
            if names and not (
                LOCK in names and names <= _OWN_FILES | {ROUNDS, METRICS, CLIENTS, LABELS, UNMASKING}
            ):
                raise InputError(f"{folder}: the folder holds other files and is not a run; name another")
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / LOCK, os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise InputError(f"{folder}: another fedort process is writing this run") from None
        return lock
