"""Chooses whom to invite, and for a cohort rule keeps the record of each client's participation."""

from collections.abc import Iterable
from itertools import islice

from fedort.aggregation.cohort_rules import Candidate, CohortRule, Draw, chosen_by
from fedort.core.randomness import generator
from fedort.rounds.messages import Checkpoint, Participation, Task, Update

_NEVER = Participation()


class Cohorts:
    """Applies the strategy's cohort rule. Without one, it takes the first of the shuffled clients."""

    def __init__(self, rule: CohortRule | None, is_private: bool) -> None:
        self._rule, self._is_private = rule, is_private
        self._reports: dict[str, tuple[int, float]] = {}  # each client's examples and loss in this round

    def choose(
        self, free: Iterable[str], wanted: int, task: Task, invited: int, last: Checkpoint
    ) -> tuple[str, ...]:
        """Up to `wanted` of the free clients. `invited` counts this attempt's earlier invitations."""
        if self._rule is None:
            return tuple(islice(free, wanted))
        candidates = [Candidate(c, last.participation.get(c, _NEVER), self._is_private) for c in sorted(free)]
        random = generator(task.seed, "cohort rule", task.round, task.attempt, invited)
        draw = Draw(task.round, min(wanted, len(candidates)), tuple(candidates), random)
        return chosen_by(self._rule, draw) if candidates else ()

    def note(self, update: Update) -> None:
        if self._rule and not self._is_private:
            (client,), scalars = update.clients, update.scalars
            self._reports[client] = int(scalars["examples"]), scalars["loss"] / scalars["seen"]

    def after(self, last: Checkpoint, cohort: Iterable[str]) -> dict[str, Participation]:
        """The record once this cohort has counted."""
        if self._rule is None:
            return {}
        record, reports, self._reports = dict(last.participation), self._reports, {}
        for client in cohort:
            count = record.get(client, _NEVER).count + 1
            record[client] = Participation(count, last.round + 1, *reports.get(client, ()))
        return record
