"""The course of a run, as a state machine with no I/O and no clock.

A driver calls a method for each event, passing the time, and carries out the effects that come back:

    invite → Assign(train) → receive… → Commit → committed → [Assign(evaluate) → receive…] → Record

A simulator can first say only who `arrive`s when. Once the round has closed, it computes what is `owed`.
Secure aggregation does the same, and brings the owed updates as one sum, or has the coordinator `retry`.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np

from fedort.aggregation.schedules import Poisson, Schedule, Synchronous
from fedort.config.experiment import Experiment
from fedort.coordinator.effects import Assign, Commit, Effect, Record, Revoke
from fedort.coordinator.holdout import Holdout
from fedort.coordinator.seats import Seats
from fedort.coordinator.tasks import make_task
from fedort.core.errors import LOWER_RATE, DivergedError, listing
from fedort.core.randomness import generator, lazy_shuffle
from fedort.privacy.mechanism import Mechanism
from fedort.rounds.messages import Checkpoint, Ledger, Metrics, Task, Update
from fedort.strategies.aggregator import Aggregator

_MOST_REPEATS = 5  # attempts, after which a pinned round is given up if others could go on


class _Phase(enum.Enum):
    TRAINING = enum.auto()
    CLOSED = enum.auto()
    COMMITTING = enum.auto()
    EVALUATING = enum.auto()


class Coordinator:
    """Runs a resolved experiment from `checkpoint` on. `pinned` is as an earlier process left it."""

    def __init__(
        self,
        experiment: Experiment,
        aggregator: Aggregator,
        schedule: Schedule,
        checkpoint: Checkpoint,
        pinned: tuple[str, ...] = (),
    ) -> None:
        self.checkpoint = checkpoint
        self.schedule = self._planned = schedule
        self._experiment = experiment
        self._aggregator = aggregator
        self._last_round = experiment.rounds
        self._seats = Seats()
        self._candidates = 0
        self._started = math.inf
        self._holdout: Holdout | None = None
        for flight in checkpoint.timeline.flights:
            self._seats.working[flight.client] = self.task("train", flight.round)
        self._begin_round(pinned)

    @property
    def finished(self) -> bool:
        return self._phase is _Phase.TRAINING and self.checkpoint.round >= self._last_round

    @property
    def is_training(self) -> bool:
        """Whether an update that came now could count. At other times, a driver holds it back."""
        return self._phase is _Phase.TRAINING and not self.finished

    @property
    def is_closed(self) -> bool:
        """Whether the cohort is settled, and some of its updates are owed."""
        return self._phase is _Phase.CLOSED

    @property
    def open_seats(self) -> int:
        return self.schedule.open_seats(self._seats.tally) if self.is_training else 0

    @property
    def least_to_invite(self) -> int:
        return 1 if self._seats.invited else self.schedule.least_to_start

    @property
    def deadline(self) -> float:
        """When `tick` is next due."""
        if self._holdout:
            return self._holdout.deadline
        return self._started + self.schedule.deadline if self.is_training else math.inf

    @property
    def owed(self) -> dict[str, Task]:
        """Once the round has closed, the updates that it still needs."""
        seats = self._seats
        return {c: seats.arrived[c] for c in sorted(seats.owed)} if self.is_closed else {}

    @property
    def least_survivors(self) -> int:
        """How many of the owed updates a secure sum must hold, whatever its own tolerance for drop-outs."""
        return len(self.pinned) or self._experiment.round.min_clients or 0

    def shortfall(self, connected: int) -> int:
        """How many more clients the round needs to reach its quorum."""
        tally = self._seats.tally
        seated = tally.working + tally.arrived if tally.invited else connected
        return min(self.open_seats, max(0, self.schedule.quorum - seated))

    def task(self, kind: Literal["train", "evaluate"], round_number: int, attempt: int = 0) -> Task:
        return make_task(self._experiment, self._aggregator, self.checkpoint, kind, round_number, attempt)

    def invite(
        self, candidates: Sequence[str], now: float, is_available: Callable[[str], bool] = bool
    ) -> list[Effect]:
        """Fill the open seats at random from candidates in sorted order. It costs what the seats do."""
        if not (wanted := self.open_seats):
            return []
        seats, task = self._seats, self.task("train", self.checkpoint.round + 1, self.attempt)
        resting = set(self.checkpoint.resting)
        if self.pinned:
            can_repeat = set(candidates).difference(seats.barred).issuperset(self.pinned)
            others = len(set(candidates).difference(self.pinned, resting))
            if others >= self._planned.quorum and (not can_repeat or self.attempt >= _MOST_REPEATS):
                return self._give_up_round()
            if not can_repeat:
                return []
        candidates = self.pinned or candidates
        order = lazy_shuffle(len(candidates), task.seed, "cohort", task.round, task.attempt, seats.invited)
        if isinstance(self.schedule, Poisson):  # a binomial count of a shuffle is a coin for each client
            wanted = generator(task.seed, "draw", task.round).binomial(
                len(candidates), wanted / len(candidates)
            )
            order = islice(order, wanted)
        drawn = (candidates[at] for at in order)
        free = (c for c in drawn if seats.is_free(c) and c not in resting and is_available(c))
        clients = tuple(islice(free, wanted))
        if len(clients) < self.least_to_invite:
            return []
        seats.invite(task, clients)
        self._started = min(self._started, now)
        self._downloads += len(clients)
        self._candidates = len(candidates)
        return [Assign(task, clients), *self._settle()]

    def arrive(self, task: Task, client: str) -> list[Effect]:
        """A client has finished, and its update can be had if it is needed."""
        if not (self.is_training and self._seats.working.get(client) == task):
            return []
        self._seats.arrive([client])
        return self._settle()

    def receive(self, task: Task, update: Update) -> list[Effect]:
        """Count an update, unless it is late, repeated or unasked for."""
        seats, clients = self._seats, update.clients
        if self._holdout and task == self._holdout.task and self._holdout.waiting.issuperset(clients):
            self._holdout.add(update)
            return self._settle()
        if self.is_training and all(seats.working.get(client) == task for client in clients):
            seats.arrive(clients)
        if not all(client in seats.owed and seats.arrived[client] == task for client in clients):
            return []
        seats.owed.difference_update(clients)
        self._aggregator.add(update, staleness=self.checkpoint.round - task.version)
        return self._settle()

    def pin(self, survivors: Sequence[str]) -> None:
        """Their sum is about to be unmasked. Any other sum from these weights would expose the difference."""
        self.pinned = tuple(survivors)

    def receive_survivors(self, task: Task, update: Update) -> list[Effect]:
        """Count the sum of some of the owed updates, and do without the others."""
        for client in self._seats.owed.difference(update.clients):
            self._seats.vacate(client)
        return self.receive(task, update)

    def retry(self) -> list[Effect]:
        """The owed updates cannot be had. Whoever has failed stays out, or the next attempt would too."""
        revoke, barred = self._dismiss_all(), self._seats.barred
        self.attempt += 1
        self._begin_attempt()
        self._seats.barred = barred
        return [revoke]

    def release(self, task: Task, client: str, cause: Literal["lost", "failed", "diverged"]) -> list[Effect]:
        """Give up on a client's task. Only a client that was merely lost may try this round again."""
        if self._holdout and task == self._holdout.task:
            self._holdout.waiting.discard(client)
        elif self._seats.unseat(task, client, self.is_training):
            if cause != "lost":
                self._seats.barred.add(client)
            if cause == "diverged":
                self._note_divergence(client)
        return self._settle()

    def readmit(self, client: str) -> list[Effect]:
        """A client has started afresh, perhaps mended. The round may have nobody else to wait for."""
        self._seats.barred.discard(client)
        return []

    def tick(self, now: float) -> list[Effect]:
        """At its deadline, a round makes do with what has come. Below its quorum, it starts again."""
        if now < self.deadline:
            return []
        if self._holdout:
            late, self._holdout.waiting = tuple(sorted(self._holdout.waiting)), set()
            return [Revoke(late), *self._settle()]
        late = self._seats.revoke(math.inf)
        if not self.schedule.is_complete(self._seats.tally):
            late += tuple(sorted(self._seats.owed))
            self.attempt += 1
            self._begin_attempt()
        return [Revoke(late), *self._settle()]

    def committed(self, checkpoint: Checkpoint, now: float) -> list[Effect]:
        """The last Commit is durable, in this form. After a restart, this finishes an unrecorded round."""
        self.checkpoint = checkpoint
        if not (self._experiment.data.holdout and self._evaluation_is_due):
            return self._record({})
        self._phase = _Phase.EVALUATING
        task = self.task("evaluate", checkpoint.round)
        self._holdout = Holdout(task, checkpoint.cohort, now + self.schedule.deadline)
        return [Assign(task, checkpoint.cohort)]

    def stop(self) -> None:
        """End the run with the round that has just been recorded."""
        self._last_round = self.checkpoint.round

    def divergence(self, where: str, cause: str = "") -> DivergedError:
        return diverged(self.checkpoint.round + 1, where, cause)

    def _begin_round(self, pinned: tuple[str, ...] = ()) -> None:
        self.pinned = pinned
        self._holdout = None
        self.attempt = self._downloads = 0
        self._diverged: set[str] = set()
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._phase, self.schedule = _Phase.TRAINING, self._planned
        if everyone := len(self.pinned):
            self.schedule = Synchronous(everyone, everyone, everyone, self._planned.deadline)
        self._seats.clear()
        self._aggregator.clear()
        self._started = math.inf

    def _note_divergence(self, client: str) -> None:
        """One client's NaN costs only that client. With half the cohort's, the settings are at fault."""
        self._diverged.add(client)
        if len(self._diverged) >= max(self.schedule.goal / 2, min(2, self._candidates)):
            raise self.divergence(
                f"on client {listing(sorted(self._diverged))}",
                f"{LOWER_RATE}. A client's log may name the node",
            )

    def _settle(self) -> list[Effect]:
        if self._holdout:
            return [] if self._holdout.waiting else self._record(self._holdout.metrics())
        effects: list[Effect] = []
        if self.is_training and self.schedule.is_complete(self._seats.tally):
            self._phase = _Phase.CLOSED
            if stale := self._seats.revoke(self.checkpoint.round + 2 - self.schedule.max_staleness):
                effects.append(Revoke(stale))
        if self.is_closed and not self._seats.owed:
            effects.append(self._aggregate())
        return effects

    def _dismiss_all(self) -> Revoke:
        return Revoke((*self._seats.revoke(math.inf), *self._seats.arrived))

    def _give_up_round(self) -> list[Effect]:
        """Its survivors cannot all be had again. Others train the same weights in the next."""
        last, mechanism, revoke = self.checkpoint, self._aggregator.mechanism, self._dismiss_all()
        self._seats.clear()
        ledger, resting = mechanism.write_off(last) if mechanism else None, (*last.resting, *self.pinned)
        unchanged = Checkpoint(last.round + 1, last.weights, last.state, ledger=ledger, resting=resting)
        return [revoke, self._commit(unchanged, {})]

    def _aggregate(self) -> Commit:
        reached, sums = self._aggregator.finish(self.checkpoint)
        if not all(np.isfinite(array).all() for array in (reached.weights, *reached.state.values())):
            raise self.divergence("on the server")
        return self._commit(reached, sums)

    def _commit(self, reached: Checkpoint, sums: dict[str, float]) -> Commit:
        aggregator, tasks = self._aggregator, self._seats.arrived
        metrics: Metrics = {
            "round": reached.round,
            "clients": len(tasks),
            "train_loss": sums["loss"] / sums["seen"] if "loss" in sums else None,
            "bytes_up": int(sums.get("bytes_up", 0)),
            "bytes_down": self._downloads * aggregator.download_bytes + int(sums.get("bytes_down", 0)),
        }
        if aggregator.mechanism and reached.ledger:
            metrics |= ledger_metrics(aggregator.mechanism, reached.ledger, self.checkpoint)
        if self._experiment.local.schedule:
            metrics["lr"] = self.task("train", reached.round).local.lr
        if aggregator.strategy.buffered:
            metrics["staleness"] = sums["staleness"] / len(tasks)
        if self.attempt:
            metrics["attempts"] = self.attempt + 1
        self._phase = _Phase.COMMITTING
        return Commit(replace(reached, cohort=tuple(sorted(tasks)), metrics=metrics), tasks)

    @property
    def _evaluation_is_due(self) -> bool:
        number = self.checkpoint.round
        return number % self._experiment.eval_every == 0 or number == self._experiment.rounds

    def _record(self, scores: Metrics) -> list[Effect]:
        self._begin_round()
        return [Record(self.checkpoint, self._evaluation_is_due, scores)]


def ledger_metrics(mechanism: Mechanism, ledger: Ledger, last: Checkpoint) -> Metrics:
    """What a private round reports, given its ledger and the checkpoint before it."""
    spent, clipping = mechanism.epsilon(ledger), mechanism.clipping(last)
    metrics: Metrics = {"epsilon": spent if spent < math.inf else None}
    return metrics | ({"clip": clipping.norm} if clipping.adaptive else {})


def diverged(round_number: int, where: str, cause: str = "") -> DivergedError:
    kept = f"Round {round_number - 1} is kept" if round_number > 1 else "No round was completed"
    return DivergedError(
        f"training diverged in round {round_number}: NaN or infinity {where}. {kept}. {cause or LOWER_RATE}",
        cause,
    )
