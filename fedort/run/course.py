"""A run's course: the settings that hold in each round, once the experiment's `changes` are applied."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from msgspec import structs, to_builtins

from fedort.aggregation.schedules import Schedule
from fedort.config.experiment import Experiment
from fedort.config.settings import Change
from fedort.config.validation import convert
from fedort.coordinator.events import Skip
from fedort.core.errors import InputError
from fedort.rounds.messages import BACK_TO, Checkpoint
from fedort.store.journal import Journal
from fedort.store.run import read_bundle, read_checkpoint
from fedort.strategies import Strategy, soundness

Check = Callable[[Strategy, Experiment], None]
_Stretch = tuple[int, Experiment, Schedule]  # from that round on


class Course:
    """The part of a plan that may change during the run, though never for a round that is committed."""

    def __init__(self, experiment: Experiment, strategy: Strategy, check: Check) -> None:
        self._first, self._strategy, self._check = experiment, strategy, check
        self.changes, self._stretches, self._detours = self._lay_out(experiment.changes)

    def experiment(self, number: int) -> Experiment:
        """The experiment with the learning rate and the cohort of this round."""
        return self._stretch(number)[1]

    def schedule(self, number: int) -> Schedule:
        return self._stretch(number)[2]

    def add(self, changes: Iterable[Change]) -> None:
        """Take further changes, or raise InputError and stay as it was."""
        self.changes, self._stretches, self._detours = self._lay_out((*self.changes, *changes))

    def sources(self, after: int) -> set[int]:
        """The rounds whose checkpoints the changes after this round will need."""
        return {c.source for c in self._detours.values() if c.round > after and c.source is not None}

    def has_gone_back(self, by: int) -> bool:
        """Whether any round up to this one has undone others."""
        return any(change.round <= by and _undone(change) for change in self._detours.values())

    def is_undone(self, number: int, by: float = math.inf) -> bool:
        """Whether a rollback, in any round up to `by`, has undone this round."""
        return any(number in _undone(change) for change in self._detours.values() if change.round <= by)

    def is_detour(self, number: int) -> bool:
        """Whether this round takes its weights without training."""
        return number in self._detours or self._first.evaluation.only

    def detour(self, folder: Path, last: Checkpoint, bound: tuple[str, ...]) -> Skip:
        """The event that stands for the round after `last`, which is a detour.

        `bound` are the clients that may not be summed again from the last round's weights.
        """
        change = self._detours.get(last.round + 1)
        if change is None or change.source is None or self._first.evaluation.only:
            return Skip(())
        if change.back_to == last.round:
            return Skip((*last.excluded, *bound), notes={BACK_TO: change.back_to})
        source = read_checkpoint(folder, change.source)
        if change.back_to is not None:
            return Skip(source.excluded, source, {BACK_TO: change.back_to})
        weights, trained = last.weights.copy(), slice(read_bundle(folder).manifest.trainable_size)
        rounds, going_back = range(source.round + 1, last.round + 1), self._going_back()
        steps = sum(not (number in going_back or self.is_undone(number, last.round)) for number in rounds)
        weights[trained] += (last.weights[trained] - source.weights[trained]) / max(1, steps)
        return Skip((), replace(last, weights=weights), {"extrapolate": source.round})

    def _going_back(self) -> set[int]:
        return {number for number, change in self._detours.items() if change.back_to is not None}

    def _stretch(self, number: int) -> _Stretch:
        return self._stretches[bisect_right(self._stretches, number, key=lambda stretch: stretch[0]) - 1]

    def _lay_out(
        self, given: Iterable[Change]
    ) -> tuple[tuple[Change, ...], list[_Stretch], dict[int, Change]]:
        changes = tuple(sorted(given, key=lambda change: change.round))
        experiment = structs.replace(self._first, changes=changes)
        stretches = [(0, experiment, soundness.make_schedule(self._strategy, experiment))]
        detours: dict[int, Change] = {}
        for change in changes:
            try:
                if change.source is not None:
                    _check_detour(change, detours)
                    detours[change.round] = change
                if change.cohort or change.lr is not None:
                    experiment = _changed(experiment, change)
                    self._check(self._strategy, experiment)
                    stretches.append(
                        (change.round, experiment, soundness.make_schedule(self._strategy, experiment))
                    )
            except InputError as error:
                raise InputError(f"the change in round {change.round}: {error}") from None
        return changes, stretches, detours


def with_recorded_changes(experiment: Experiment, journal: Journal) -> Experiment:
    """The experiment with its operator's changes. Those of past rounds must be as they were."""
    if (header := journal.header) is None:
        return experiment
    steered = [change for entry in header.steered for change in entry.changes]
    changes = (*(change for change in experiment.changes if change not in steered), *steered)
    before = {convert(table, Change) for table in header.experiment.get("changes", ())}
    if altered := [change.round for change in before ^ set(changes) if change.round <= journal.committed]:
        raise InputError(
            f"{journal.folder}: cannot resume: the changes in round {min(altered)} are not those that it was "
            f"run with. Undo that, and make a change from round {journal.committed + 1} on"
        )
    return structs.replace(experiment, changes=changes)


def describe_change(change: Change) -> str:
    """A change as it is written in an experiment's `changes`."""
    return "{ " + ", ".join(f"{key} = {value}" for key, value in to_builtins(change).items()) + " }"


def _changed(experiment: Experiment, change: Change) -> Experiment:
    changed = experiment.override({f"round.{key}": value for key, value in change.cohort.items()})
    if change.lr is None:
        return changed
    return structs.replace(changed, local=structs.replace(changed.local.relative(), lr=change.lr))


def _undone(change: Change) -> range:
    return range(0) if change.back_to is None else range(change.back_to + 1, change.round)


def _check_detour(change: Change, earlier: dict[int, Change]) -> None:
    if change.round in earlier:
        raise InputError("another change already takes that round's place")
    for other in earlier.values():
        if change.source in _undone(other):  # the clients' states of that time are gone
            raise InputError(f"round {change.source} was undone in round {other.round}")
