"""A queue's folder: queue.json lists the jobs, and runs/NAME is each one's run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import msgspec

from fedort.core.errors import InputError, suggestion
from fedort.core.files import is_locked, lock, stamp
from fedort.store.documents import read_document, write_document
from fedort.store.run import FORMAT, is_run, read_header, read_history

JobState = Literal["queued", "running", "paused", "complete", "failed", "cancelled"]

_INDEX, _RUNS, _SERVER_LOCK, _EDIT_LOCK, _SUBMIT_LOCK = (
    "queue.json",
    "runs",
    "server.lock",
    "lock",
    "submit.lock",
)


class Entry(msgspec.Struct, kw_only=True):
    """One job. Its run's header has its experiment."""

    name: str
    run_id: str
    rounds: int
    state: JobState = "queued"
    submitted: float
    changed: float  # when its state last did
    error: str = ""

    def enter(self, state: JobState, error: str = "") -> None:
        self.state, self.error, self.changed = state, error, time.time()


class _Index(msgspec.Struct):
    format: int = FORMAT
    jobs: list[Entry] = []


class Queue:
    """The jobs of one server, in the order in which they run. Operators and the server share it by a lock."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder = folder
        self._path = folder / _INDEX
        self._read: tuple[object, list[Entry]] = (None, [])
        if create and not self._path.exists():
            if folder.is_dir() and {path.name for path in folder.iterdir()} - {_EDIT_LOCK, _INDEX}:
                raise InputError(f"{folder}: the folder holds other files and is not a queue; name another")
            folder.mkdir(parents=True, exist_ok=True)
            with lock(folder / _EDIT_LOCK):
                if not self._path.exists():
                    write_document(self._path, _Index())
        self.jobs()

    @property
    def is_served(self) -> bool:
        return is_locked(self.folder / _SERVER_LOCK)

    def run_folder(self, name: str) -> Path:
        return self.folder / _RUNS / name

    def jobs(self) -> list[Entry]:
        """The jobs as they are now. The file is read only if it has changed."""
        if (found := stamp(self._path)) != self._read[0]:
            self._read = found, self._load().jobs
        return self._read[1]

    @contextmanager
    def editing(self) -> Iterator[list[Entry]]:
        """The jobs, to be changed in place. They are on disk when the block ends."""
        with lock(self.folder / _EDIT_LOCK):
            yield (index := self._load()).jobs
            write_document(self._path, index)

    @contextmanager
    def job(self, name: str) -> Iterator[Entry]:
        """One job, to be changed in place."""
        with self.editing() as jobs:
            if name not in (named := {job.name: job for job in jobs}):
                raise InputError(f"{self.folder}: no job is named {name}; {suggestion(name, named)}")
            yield named[name]

    def rounds_done(self, name: str) -> int:
        folder = self.run_folder(name)
        return read_history(folder, read_header(folder)).recorded if is_run(folder) else 0

    def set_aside(self, name: str, state: Literal["paused", "cancelled"]) -> None:
        with self.job(name) as job:
            if job.state not in ("queued", "running", "paused", state):
                raise InputError(f"{name} cannot be {state}, since its state is {job.state}")
            job.enter(state)

    def resume(self, name: str, rounds: int | None) -> None:
        """Queue a job again, in its old place. A complete one needs more `rounds`."""
        with self.job(name) as job:
            if job.state == "running" and rounds:
                raise InputError(f"{name} is running; pause it before you change its rounds")
            if job.state == "complete" and (rounds or 0) <= job.rounds:
                raise InputError(f"{name} is complete; to go on, give it more than {job.rounds} --rounds")
            if rounds and rounds < (done := self.rounds_done(name)):
                raise InputError(f"--rounds is {rounds}, and {name} already has {done}")
            job.rounds = rounds or job.rounds
            if job.state != "running":
                job.enter("queued")

    def serving(self) -> IO[bytes]:
        return lock(self.folder / _SERVER_LOCK, if_busy=f"{self.folder}: another server has this queue")

    def submitting(self) -> IO[bytes]:
        """The lock for one submission, which may take minutes and so must not keep others from editing."""
        return lock(self.folder / _SUBMIT_LOCK)

    def _load(self) -> _Index:
        return read_document(self._path, _Index, FORMAT, "queue")
