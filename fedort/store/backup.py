"""Copies a run, even one that is being written, and brings an earlier copy up to date."""

import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fedort.core.errors import InputError
from fedort.core.files import PARTIAL, file_digest, remove, replacing
from fedort.core.system import system
from fedort.rounds.messages import Metrics
from fedort.store.bundle import INDEX
from fedort.store.checkpoints import Checkpoints
from fedort.store.checksums import DamagedError
from fedort.store.client_states import ClientStates
from fedort.store.documents import write_document
from fedort.store.history import History, write_lines
from fedort.store.journal import claim
from fedort.store.run import (
    BASELINES,
    BUNDLE,
    CLIENTS,
    HEADER,
    LABELS,
    METRICS,
    OLD_FIXED_COHORT,
    OPERATIONS,
    ROUNDS,
    RunHeader,
    is_run,
    read_bundle,
    read_header,
    read_history,
)
from fedort.store.tensors import SUFFIX, read_facts, read_tensors

_TRIES = 100  # at catching a moment of a run that deletes its files as quickly as they are copied
_STAGING = ROUNDS + PARTIAL


@dataclass(frozen=True)
class Backup:
    """What a backup holds, and how much it had to copy."""

    round: int
    copied_bytes: int


def back_up(source: Path, target: Path) -> Backup:
    """Make `target` a copy of the run as it was at one moment. It takes no lock on `source`.

    New files are checked before the first old one is touched, so a failure leaves the last backup sound.
    """
    header = read_header(source)
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{target}: that is within the run itself; name a folder elsewhere")
    with ExitStack() as stack:
        stack.enter_context(claim(target))
        before = _earlier_lines(target, header)
        copy = _Copy(source, target, header)
        stack.callback(shutil.rmtree, target / _STAGING, ignore_errors=True)
        history, wanted = copy.stage_a_moment(header)
        lines = history.through(history.recorded)
        if lines[: len(before)] != before:
            raise InputError(
                f"{target}: it has rounds that {source} lacks, as when a standby has gone on from it. "
                "Back up into another folder"
            )
        # Read last, so that it knows of every cohort and noise that the copied rounds were bound by.
        header = read_header(source)
        copy.bundle()
        copy.finish(replace(header, copied=time.time()), lines, wanted)
        return Backup(history.reached, copy.copied_bytes)


def _earlier_lines(target: Path, header: RunHeader) -> list[Metrics]:
    if not is_run(target):
        return []
    if (earlier := read_header(target)).id != header.id:
        raise InputError(f"{target}: it holds another run; name another folder")
    history = read_history(target, earlier)
    return history.through(history.recorded)


class _Copy:
    """The files of one backup. Their paths are relative to a run's folder."""

    def __init__(self, source: Path, target: Path, header: RunHeader) -> None:
        self._source, self._target = source, target
        self._staged: dict[Path, Path] = {}
        self.copied_bytes = 0
        rounds = source / ROUNDS  # whose permissions may guard secret noise
        self._mode = rounds.stat().st_mode & 0o777 | 0o700 if rounds.exists() else 0o700
        is_correlated = bool(header.experiment.get("privacy", {}).get("blt"))
        self._is_secret = is_correlated and header.driver != "simulate"  # for Windows, which has no modes

    def stage_a_moment(self, header: RunHeader) -> tuple[History, set[Path]]:
        """Stage the checkpoints and clients' states of one moment. Returns its history, and their paths."""
        self._make_folder(_STAGING)
        for _ in range(_TRIES):
            history = read_history(self._source, header)
            try:
                return history, self._stage_all(history, is_simulated=header.driver == "simulate")
            except (FileNotFoundError, DamagedError) as error:
                if read_history(self._source, header).reached == history.reached:  # so it was not pruned
                    raise InputError(f"{self._source} cannot be backed up as it is: {error}") from None
        raise InputError(f"{self._source}: its rounds are deleted before they are copied; raise keep_rounds")

    def bundle(self) -> None:
        bundle = read_bundle(self._source)
        (self._target / BUNDLE).mkdir(exist_ok=True)
        if _digest(self._target / BUNDLE / INDEX) != bundle.digest:
            for name in (*bundle.verify().index.files, INDEX):  # the index is last, and vouches for the rest
                self._copy(bundle.folder / name, self._target / BUNDLE / name)

    def finish(self, header: RunHeader, lines: list[Metrics], wanted: set[Path]) -> None:
        """Put the staged files in place. A copy that is cut short here resumes from an earlier round."""
        target = self._target
        self._make_folder(ROUNDS)
        for name in LABELS, BASELINES, OPERATIONS, OLD_FIXED_COHORT:
            with suppress(FileNotFoundError):
                self._copy(self._source / name, target / name)
        if is_run(target):
            write_document(target / HEADER, header)
        write_lines(target / METRICS, lines)
        for path in sorted(wanted & self._staged.keys()):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            system.rename(self._staged[path], target / path)
        for folder in {parent for path in wanted & self._staged.keys() for parent in path.parents}:
            system.sync(target / folder)
        write_document(target / HEADER, header)
        for name in ROUNDS, CLIENTS:
            for path in (target / name).rglob(f"*{SUFFIX}"):
                if path.relative_to(target) not in wanted:
                    remove(path)

    def _make_folder(self, name: str) -> None:
        (self._target / name).mkdir(self._mode, exist_ok=True)
        if self._is_secret:
            system.enforce_private_mode(self._target / name)

    def _stage_all(self, history: History, is_simulated: bool) -> set[Path]:
        checkpoints, states = Checkpoints(Path(ROUNDS)), ClientStates(Path(CLIENTS))
        newest = [checkpoints.path(history.reached)] if history.reached else []
        for path in newest:
            self._stage(path)
        if newest and is_simulated:
            facts = Checkpoints(self._source / ROUNDS).facts(history.reached)
            needed = [states.path(client, number) for client, number in facts.counted.items()]
            needed += [checkpoints.path(f.round - 1) for f in facts.timeline.flights if f.round > 1]
            for path in needed:
                self._stage(path)
            newest += needed
        others = [checkpoints.path(number) for number in history.kept]
        others += [path.relative_to(self._source) for path in self._source.glob(f"{CLIENTS}/*/*{SUFFIX}")]
        wanted = set(newest)
        for path in set(others) - wanted:
            with suppress(FileNotFoundError):  # it has been pruned meanwhile
                self._stage(path)
                wanted.add(path)
        return wanted

    def _stage(self, path: Path) -> None:
        """Copy a checkpoint or a state, unless the backup has it. Its metadata holds its checksum."""
        with suppress(DamagedError):
            held = self._staged.get(path, self._target / path)
            if read_facts(held, "file") == read_facts(self._source / path, "file"):
                return
        staged = self._target / _STAGING / "-".join(path.parts)
        self._copy(self._source / path, staged)
        try:
            read_tensors(staged, "file")
        except DamagedError:
            raise DamagedError(f"{self._source / path}: the file is damaged") from None
        self._staged[path] = staged

    def _copy(self, source: Path, target: Path) -> None:
        with system.patiently(lambda: source.open("rb")) as original, replacing(target) as file:
            shutil.copyfileobj(original, file)
            self.copied_bytes += file.tell()


def _digest(path: Path) -> str | None:
    return file_digest(path) if path.exists() else None
