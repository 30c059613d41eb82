"""The writing side of a run's folder.

A round is first committed (its checkpoint appears, whole) and then recorded (its line of metrics is
appended). A crash between the two leaves a checkpoint that the next process records.
"""

import copy
import errno
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from fedort.core.errors import FedortError, InputError
from fedort.core.files import PARTIAL, discard_folder, lock, remove, remove_folder
from fedort.core.system import system
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.store.bundle import Bundle
from fedort.store.checkpoints import Checkpoints
from fedort.store.documents import read_document, write_document
from fedort.store.history import append_line, write_lines
from fedort.store.run import (
    BASELINES,
    BUNDLE,
    CLIENTS,
    HEADER,
    LABELS,
    METRICS,
    OLD_FIXED_COHORT,
    OWN_FILES,
    ROUNDS,
    FixedCohort,
    RunHeader,
    Steering,
    is_run,
    read_header,
    read_history,
)

log = logging.getLogger(__name__)

LOCK = "lock"
_STAGED_BUNDLE = BUNDLE + PARTIAL
_OWN_FILES = {LOCK, _STAGED_BUNDLE, *OWN_FILES, *(name + PARTIAL for name in OWN_FILES)}
_LASTING = ("fixed_cohort", "fixed_surveys", "asked_round", "steered", "submitted")  # in the header


class Journal:
    """Writes a run's folder, and holds its lock until closed. A new folder is removed if no run starts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staged_bundle = folder / _STAGED_BUNDLE
        self.checkpoints = Checkpoints(folder / ROUNDS)
        self._made = [path for path in (folder, *folder.parents) if not path.exists()]
        self._spool: IO[bytes] | None = None
        self._lock = claim(folder)
        try:
            self.header = self._read_header()
            history = read_history(folder, self.header)
            # Until `rewind`, these two say how far the run had come, whatever has been lost since.
            self.committed, self.recorded = max(history.reached, self.asked_round - 1), history.recorded
            self._kept = history.kept
            self._last_line: Metrics | None = None
            if self.header is None and (self.committed or (folder / METRICS).exists()):
                raise InputError(f"{folder}: {HEADER} is missing, so the run cannot go on; restore it")
            shutil.rmtree(self.staged_bundle, ignore_errors=True)
        except BaseException:
            self._lock.close()
            raise

    @property
    def asked_round(self) -> int:
        return self.header.asked_round if self.header else 0

    @property
    def settled(self) -> RunHeader | None:
        """The header, once a round, a device's noise or a queue depends on it, so it cannot be replaced."""
        header = self.header
        return header if header and (self.committed or header.asked_round or header.submitted) else None

    def rewind(self, number: int, stand_ins: Sequence[Checkpoint] = ()) -> None:
        """Go back to a round: delete any later ones, or commit `stand_ins` in their place."""
        history = read_history(self.folder, self.header)
        lines = history.through(number if stand_ins else min(number, history.recorded))
        if any(line["round"] not in history.lines for line in lines):
            log.warning("%s lacked some lines, which the checkpoints have restored", self.folder / METRICS)
        # Written before the metrics are cut, which may be the only trace of these rounds.
        for checkpoint in stand_ins:
            self.checkpoints.write(checkpoint, lines[-1])
            lines.append(checkpoint.metrics)
        self.committed = number + len(stand_ins)
        if stand_ins:
            lines.pop()  # the newest is evaluated and recorded as after a crash
        for later in history.kept:
            if later > self.committed:
                self.checkpoints.remove(later)
        self._kept = self.checkpoints.rounds()
        self.rewrite_metrics(lines)

    def start(self, header: RunHeader) -> None:
        """Write the header of a new or resumed run. A staged bundle replaces any other."""
        if self.staged_bundle.exists():
            for name in (METRICS, HEADER, LABELS):  # in this order: metrics without a header show damage
                remove(self.folder / name)
            for name in (BUNDLE, CLIENTS):
                remove_folder(self.folder / name)
            for path in [*self.staged_bundle.iterdir(), self.staged_bundle]:
                system.sync(path)
            system.rename(self.staged_bundle, self.folder / BUNDLE)
        last, digest = self.header or header, Bundle.open(self.folder / BUNDLE).digest
        fixed = {key: getattr(last, key) for key in _LASTING}
        self._write_header(replace(header, bundle=digest, **fixed))
        (self.folder / OLD_FIXED_COHORT).unlink(missing_ok=True)
        self.checkpoints.folder.mkdir(exist_ok=True)
        for leftover in self.checkpoints.folder.glob(f"*{PARTIAL}"):
            remove(leftover)
        if not self.committed:
            self.rewrite_metrics([])
        system.sync(self.folder)

    def note_asked(self, number: int) -> None:
        """Record that devices will add their own noise in this round, before any is asked to."""
        if self.header and number > self.asked_round:
            self._write_header(replace(self.header, asked_round=number))

    def note_steering(self, entry: Steering, experiment: dict[str, Any]) -> None:
        assert self.header is not None
        self._write_header(replace(self.header, steered=(*self.header.steered, entry), experiment=experiment))

    def note_submitted(self) -> None:
        assert self.header is not None
        self._write_header(replace(self.header, submitted=True))

    def note_divergence(self, why: str) -> None:
        if self.header:
            self._write_header(replace(self.header, diverged=why))

    def fix_cohort(self, clients: Collection[str], survey: str | None = None) -> None:
        """Record that the round under way, or a survey, may be repeated only with these clients."""
        assert self.header is not None
        header, fixed = self.header, FixedCohort(self.committed + (survey is None), tuple(clients))
        if survey is None:
            self._write_header(replace(header, fixed_cohort=fixed))
        else:
            current = {
                name: other for name, other in header.fixed_surveys.items() if other.round == fixed.round
            }
            self._write_header(replace(header, fixed_surveys=current | {survey: fixed}))

    def fixed_cohort(self, survey: str | None = None) -> tuple[str, ...]:
        """The clients that `fix_cohort` has recorded for that, if any."""
        header = self.header
        fixed = header and (header.fixed_cohort if survey is None else header.fixed_surveys.get(survey))
        return fixed.clients if fixed and fixed.round == self.committed + (survey is None) else ()

    def commit(self, checkpoint: Checkpoint) -> None:
        """Write a round's checkpoint durably. From here on, the round counts."""
        self.checkpoints.write(checkpoint, self._last_line)
        self._kept.append(checkpoint.round)
        self.committed = checkpoint.round

    def discard(self) -> None:
        """Take back the round that was committed and not yet recorded."""
        self.checkpoints.remove(self._kept.pop())
        self.committed -= 1

    def record(self, metrics: Metrics) -> None:
        """Append the metrics of the round that was last committed."""
        append_line(self.folder / METRICS, metrics)
        self._last_line = copy.deepcopy(metrics)  # a user's `on_round` may change them
        self.recorded += 1

    def rewrite_metrics(self, lines: list[Metrics]) -> None:
        write_lines(self.folder / METRICS, lines)
        self.recorded, self._last_line = len(lines), lines[-1] if lines else None

    def prune(self, newest: int, spared: Collection[int | None]) -> None:
        """Delete all checkpoints but the `newest` few and the `spared` ones."""
        for number in self._kept[:-newest]:
            if number not in spared:
                with suppress(PermissionError):  # on Windows a backup has it open, so it goes the next time
                    self.checkpoints.path(number).unlink(missing_ok=True)
                    self._kept.remove(number)

    def write_label_counts(self, counts: dict[str, list[int]]) -> None:
        write_document(self.folder / LABELS, counts)

    def write_baselines(self, scores: dict[str, Metrics]) -> None:
        write_document(self.folder / BASELINES, {"rounds": self.recorded, "scores": scores})

    def spool(self) -> IO[bytes]:
        """An empty file without a name on the run's disk. It lasts until the next call, or `close`."""
        if self._spool:
            self._spool.close()
        self._spool = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        return self._spool

    def close(self) -> None:
        if self._spool:
            self._spool.close()
        discard_folder(self.staged_bundle)
        if self.header is None:
            shutil.rmtree(self.folder / BUNDLE, ignore_errors=True)
            system.remove_lock(self._lock)
            with suppress(OSError):  # someone else has put files there meanwhile
                for path in self._made:
                    path.rmdir()
        self._lock.close()

    def _read_header(self) -> RunHeader | None:
        if not is_run(self.folder):
            return None
        header, path = read_header(self.folder), self.folder / OLD_FIXED_COHORT
        if header.format == 1 and path.exists():
            return replace(header, fixed_cohort=read_document(path, FixedCohort, 1, "run"))
        return header

    def _write_header(self, header: RunHeader) -> None:
        write_document(self.folder / HEADER, header)
        self.header = header


def claim(folder: Path) -> IO[bytes]:
    """Take the lock of a folder that holds a run, or may be given one."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if folder.is_dir() and not is_run(folder):
        names = {path.name for path in folder.iterdir()}
        # With our lock among them, these are what a crash during set-up left.
        if names and not (LOCK in names and names <= _OWN_FILES):
            raise InputError(f"{folder}: the folder holds other files and is not a run; name another")
    folder.mkdir(parents=True, exist_ok=True)
    return lock(folder / LOCK, if_busy=f"{folder}: another fedort process is writing this run")


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """Lock a run's folder for writing, and explain a full disk if one ends the run."""
    try:
        with closing(Journal(folder)) as journal:
            yield journal
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FedortError(
            f"{folder}: {error.strerror}. Completed rounds are intact: free some space, perhaps set "
            "keep_rounds, and the same command goes on"
        ) from None
