"""Finds runs on disk, and reads their settings, metrics and status."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Literal, Self

import msgspec

from fedort.config.validation import flatten
from fedort.core.errors import InputError
from fedort.rounds.messages import Metrics
from fedort.rounds.scores import INITIAL, SOURCES, by_client
from fedort.store.documents import read_document
from fedort.store.run import Run, is_run, read_header

NOTE = "sweep.json"
_NOTE_FORMAT = 1
_DEPTH = 3  # enough to find the runs in a folder of sweeps

Status = Literal["finished", "stopped early", "unfinished", "diverged"]


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """The sweep.json file that a sweep writes in a run's folder when the run ends."""

    format: int = _NOTE_FORMAT
    fingerprint: str  # a digest of the settings, by which a sweep over another grid recognises the run
    rounds: int
    diverged: str | None = None


def read_note(folder: Path) -> Note | None:
    """A run's sweep.json, if it has one."""
    path = folder / NOTE
    return read_document(path, Note, _NOTE_FORMAT, "sweep") if path.is_file() else None


@dataclass(frozen=True)
class Trial:
    """A snapshot of a run's settings, metrics and status, which stays fixed even if the run goes on."""

    run: Run
    name: str
    settings: dict[str, Any]  # under dotted keys
    metrics: list[Metrics]
    status: Status
    reason: str | None  # why it stopped early or diverged

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        run, note = Run(folder), read_note(folder)
        header = read_header(folder)
        metrics, settings = run.metrics, flatten(run.experiment) | {"command": header.driver}
        status: Status = "finished" if len(metrics) >= run.experiment["rounds"] else "unfinished"
        reason = None
        if metrics and metrics[-1].get("stopped"):
            status, reason = "stopped early", str(metrics[-1]["stopped"])
        elif status == "unfinished" and header.diverged:
            status, reason = "diverged", header.diverged
        elif status == "unfinished" and note and note.diverged and note.rounds == len(metrics):
            status, reason = "diverged", note.diverged
        return cls(run, name, settings, metrics, status, reason)

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @cached_property
    def clients(self) -> dict[str, dict[str, float]]:
        """Each client's figures from the last time that it was evaluated, where the run has them by name."""
        lines = (
            {k: v for k, v in numbers(line).items() if k.partition("_")[0] in SOURCES}
            for line in self.metrics
        )
        return {client: own for line in lines for client, own in by_client(line).items()}

    @property
    def in_sweep(self) -> bool:
        return bool(re.fullmatch(r"seed-\d+", self.run.folder.name))


def numbers(line: Metrics) -> dict[str, float]:
    """The finite numbers in a line of metrics, to which a callback may have added anything."""
    return {
        key: value
        for key, value in line.items()
        if key != "round" and isinstance(value, int | float) and math.isfinite(value)
    }


def find_trials(sources: Iterable[Path]) -> list[Trial]:
    """Read each run in or below the sources, once. Its name is its path below their common folder."""
    folders: dict[Path, Path] = {}
    for source in sources:
        if not (found := list(_runs_in(source, _DEPTH))):
            cause = "neither a run nor a folder of runs" if source.exists() else "No such file or directory"
            raise InputError(f"{source}: {cause}")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    if not folders:
        raise InputError("name at least one run or sweep")
    return list(map(Trial.read, folders.values(), below_common_folder(list(folders))))


def below_common_folder(paths: Sequence[PurePath]) -> list[str]:
    """Each path without the folders that all of them share, which on different drives are none."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071  (of parts)
    return [type(path)(*path.parts[shared:]).as_posix() for path in paths]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir(), key=str):
            yield from _runs_in(child, depth - 1)


def is_per_client(key: str) -> bool:
    return "/" in key and key.removeprefix(INITIAL).partition("_")[0] in SOURCES
