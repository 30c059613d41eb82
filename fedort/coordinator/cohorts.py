"""Chooses whom to invite, and keeps the record of each client's participation if anything reads it."""

import heapq
from collections.abc import Iterable
from itertools import islice

from fedort.aggregation.cohort_rules import Candidate, CohortRule, Draw, chosen_by
from fedort.config.settings import PrivacySettings
from fedort.core.randomness import generator
from fedort.rounds.messages import NEVER, Checkpoint, Participation, Task, Update


class Cohorts:
    """Applies the participation limits and the cohort rule. Without either, it takes the first clients."""

    def __init__(self, rule: CohortRule | None, privacy: PrivacySettings) -> None:
        self._rule, self._is_private, self._has_limits = rule, privacy.hides_clients, privacy.has_limits
        self._reports: dict[str, tuple[int, float]] = {}  # each client's examples and loss in this round

    def choose(
        self, free: Iterable[str], wanted: int, task: Task, invited: int, last: Checkpoint
    ) -> tuple[str, ...]:
        """Up to `wanted` of the shuffled free clients. `invited` counts this attempt's invitations."""
        record = last.participation
        if limits := task.limits:
            free = (client for client in free if limits.admit(client, last))
        if self._rule is None:
            return _longest_rested(free, wanted, record) if limits else tuple(islice(free, wanted))
        candidates = [Candidate(c, record.get(c, NEVER), self._is_private) for c in sorted(free)]
        random = generator(task.seed, "cohort rule", task.round, task.attempt, invited)
        draw = Draw(task.round, min(wanted, len(candidates)), tuple(candidates), random)
        return chosen_by(self._rule, draw) if candidates else ()

    def note(self, update: Update) -> None:
        if self._rule and not self._is_private:
            (client,), scalars = update.clients, update.scalars
            self._reports[client] = int(scalars["examples"]), scalars["loss"] / scalars["seen"]

    def after(self, last: Checkpoint, base: Checkpoint, cohort: Iterable[str]) -> dict[str, Participation]:
        """The record once this cohort has counted. A rollback to `base` gives no limited turn back."""
        if not (self._rule or self._has_limits):
            return {}
        record = dict((last if self._has_limits else base).participation)
        reports, self._reports = self._reports, {}
        for client in cohort:
            count = record.get(client, NEVER).count + 1
            record[client] = Participation(count, last.round + 1, *reports.get(client, ()))
        return record


def _longest_rested(free: Iterable[str], wanted: int, record: dict[str, Participation]) -> tuple[str, ...]:
    """Takes turns, which fills every round if any order does. A random draw would strand the last ones."""
    new, known = list[str](), list[str]()
    for client in free:
        (known if client in record else new).append(client)
        if len(new) == wanted:
            break
    return *new, *heapq.nsmallest(wanted - len(new), known, lambda c: (record[c].last_round, record[c].count))
