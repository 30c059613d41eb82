"""The server's adapter for secure aggregation: the only file of the server that knows about it.

A client's keys count as its arrival, so quorums, over-selection and deadlines work as in a plain round. The
other phases run once the round has closed, and deliver the cohort's updates as one sum.

Two sums from the same weights over different clients would expose the difference. So once unmasking has
begun, the round is *pinned* to its survivors: it is repeated with exactly those, or else given up, and they
then sit out until the weights change. A survey is summed and pinned in the same way.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fedort.aggregation.schedules import Schedule, Synchronous
from fedort.config.experiment import Experiment
from fedort.coordinator.coordinator import RoundState
from fedort.coordinator.effects import Collect, Effect, Revoke
from fedort.coordinator.events import Arrived, Cause, Collected, CollectionFailed, Invite, Received, Skip
from fedort.core.errors import listing
from fedort.rounds.messages import Task, Update
from fedort.run.plan import Plan
from fedort.run.writer import Writer
from fedort.secure_aggregation.exact_sums import ExactSums, encoding_for
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.phases import Abort, Items, Phase
from fedort.secure_aggregation.settings import amend_task, check_settings
from fedort.secure_aggregation.unmasker import Unmasker, are_usable
from fedort.server.collector import Collector, Refuse
from fedort.server.leases import Lease, UpdateRefused
from fedort.server.roster import Roster
from fedort.server.waiting import Doorbell
from fedort.server.work_queue import WorkQueue
from fedort.strategies.soundness import population_of
from fedort.wire import federation_pb2 as pb
from fedort.wire.job import Job

__all__ = ["amend_job", "amend_task", "check_settings", "make_collector", "would_expose_on_repeating"]

log = logging.getLogger(__name__)

_MOST_REPEATS = 5  # attempts, after which a pinned round is given up if other clients could go on


def make_collector(writer: Writer, queue: WorkQueue, news: Doorbell) -> Collector:
    """The plain or the secure collector, as the experiment asks."""
    form = SecureCollector if writer.plan.experiment.privacy.secure_aggregation else Collector
    return form(writer, queue, news)


def amend_job(job: Job, experiment: Experiment) -> Job:
    return replace(job, secure_aggregation=experiment.privacy.secure_aggregation)


def would_expose_on_repeating(plan: Plan) -> bool:
    """Whether a secure sum from weights that have been summed from before might be of other clients."""
    experiment, course = plan.experiment, plan.course
    rounds = (1, *(change.round for change in course.changes))
    is_everyone = all(course.schedule(n).quorum == population_of(experiment) for n in rounds)
    return experiment.privacy.secure_aggregation and not (is_everyone or experiment.evaluation.only)


def _survey_name(task: Task) -> str | None:
    return None if task.kind == "train" else f"{task.kind} {task.scope}"


class MaskedLease(Lease):
    """A lease that also tracks its client through the phases."""

    keys, min_cohort = b"", 0
    counts: dict[str, float]  # the scalars that follow from its examples, set with the keys
    prompt: pb.Prompt | None = None  # the last that it was given
    answered = -1  # the last phase that it has answered

    @cached_property
    def fixed_point(self) -> FixedPoint | ExactSums:
        return encoding_for(self.task, self.packing)

    @property
    def is_awaited(self) -> bool:
        return (
            self.is_asked(self.answered + 1) and not self.verdict if self.is_engaged else super().is_awaited
        )

    @property
    def stage(self) -> str:
        is_exchanging = self.is_engaged and not self.is_asked(pb.PHASE_VECTOR)
        return "exchanging keys" if is_exchanging else super().stage

    def upload_bytes(self) -> int:
        return self.fixed_point.nbytes

    def take_keys(self, request: pb.ExchangeRequest) -> None:
        if not are_usable(request.keys):
            raise UpdateRefused("the keys are unusable")
        self.counts = {"weight": 1}
        if self.task.kind == "train":
            if not (request.examples or self.task.clipping):
                raise UpdateRefused("the update's examples is 0")
            self.counts = self.own_task.counts(self.checked_examples(request.examples))
        self.keys, self.min_cohort, self.is_engaged = request.keys, request.min_cohort, True

    def is_asked(self, phase: int) -> bool:
        return self.prompt is not None and self.prompt.phase == phase


class _Attempt:
    """One run through the phases, for the cohort that a round has closed with."""

    def __init__(self, leases: dict[str, MaskedLease], least: int) -> None:
        first = next(iter(leases.values()))
        assert first.task.masking
        self.leases, self.task, self.fixed_point = leases, first.task, first.fixed_point
        self.total_weight = sum(lease.counts["weight"] for lease in leases.values())
        keys = {client: lease.keys for client, lease in leases.items()}
        # A device that backed out once unmasking had begun would leave the round pinned to too few.
        minimums = {client: max(least, lease.min_cohort) for client, lease in leases.items()}
        self.unmasker = Unmasker(
            keys, first.task.masking, minimums, first.fixed_point.narrow, first.fixed_point.nbytes
        )
        self.deadline = math.inf

    def open_phase(self, deadline: float) -> Revoke:
        """Give each remaining lease its prompt, and revoke the others."""
        prompts, self.deadline = self.unmasker.prompts(), deadline
        for client, prompt in prompts.items():
            self.leases[client].prompt = pb.Prompt(
                phase=pb.Phase.Name(prompt.phase),
                seat=prompt.seat,
                clients=prompt.clients,
                items=prompt.items,
                total_weight=self.total_weight,
            )
        return Revoke(tuple(client for client in self.leases if client not in prompts), "deadline")

    def finish(self) -> Update:
        """The unmasked sum of the survivors' updates."""
        unmasker = self.unmasker
        step = self.fixed_point.step(unmasker.graph.size, self.total_weight)
        total = self.fixed_point.decode_sum(unmasker.finish(), tuple(unmasker.survivors), step)
        counts = Counter[str]()
        for client in unmasker.survivors:
            counts.update(self.leases[client].counts)
        traffic = {"bytes_up": unmasker.bytes_up, "bytes_down": unmasker.bytes_down}
        return replace(total, scalars={**counts, **total.scalars, **traffic})


class SecureCollector(Collector):
    """The secure form of collecting updates: the server learns only their sum."""

    lease_type = MaskedLease
    hides_updates = True

    def __init__(self, writer: Writer, queue: WorkQueue, news: Doorbell) -> None:
        super().__init__(writer, queue, news)
        self._entrants: dict[str, MaskedLease] = {}
        self._running: _Attempt | None = None

    @property
    def schedule(self) -> Schedule:
        planned, everyone = super().schedule, len(self._pinned)
        return Synchronous(everyone, everyone, everyone, planned.deadline) if everyone else planned

    @property
    def deadline(self) -> float:
        if self._running is None:
            return math.inf
        return self._running.deadline if self._running.unmasker.awaited else -math.inf

    def is_cohort_present(self, roster: Roster) -> bool:
        return super().is_cohort_present(roster) and all(client in roster for client in self._pinned)

    def is_short(self, roster: Roster, client: str) -> bool:
        return super().is_short(roster, client) or client in self._pinned

    def stall(self, roster: Roster) -> tuple[str, str]:
        absent = [client for client in self._pinned if client not in roster]
        if absent and self._coordinator.state is RoundState.TRAINING:
            why = "its unmasking had begun, so a sum without them would expose their updates"
            why += f". If they are gone for good, run: fedort steer {self._journal.folder} --skip-round"
            return f"{listing(absent)} again", why
        return super().stall(roster)

    def invite(self, roster: Roster, now: float) -> list[Effect]:
        if not (pinned := self._pinned):
            return super().invite(roster, now)
        last, clients = self._coordinator.checkpoint, roster.clients()
        experiment, others = self._plan.experiment, set(clients).difference(pinned, last.excluded)
        able = sum(
            self.is_eligible(roster, c) and not experiment.evaluation.is_unseen(c, experiment.seed)
            for c in others
        )
        has_others = able >= super().schedule.quorum
        is_hopeless = has_others and self.attempt >= _MOST_REPEATS
        candidates = pinned if set(clients).issuperset(pinned) and not is_hopeless else ()
        effects = self._coordinator.handle(Invite(candidates, now, schedule=self.schedule))
        if effects or not has_others:
            return effects
        log.warning("round %d is given up: its survivors cannot repeat it", last.round + 1)
        return self._coordinator.handle(Skip((*last.excluded, *pinned)))

    def accept(self, lease: Lease, result: pb.Result) -> None:
        assert isinstance(lease, MaskedLease)
        if not lease.is_asked(pb.PHASE_VECTOR):
            raise UpdateRefused("the masked update came out of turn")
        lease.answered = pb.PHASE_VECTOR
        self._queue.put(partial(self._add, lease))

    async def exchange(
        self, lease: Lease, request: pb.ExchangeRequest, refuse: Refuse, hold: float
    ) -> pb.ExchangeReply:
        """Take a client's answer to a phase, and wait up to `hold` seconds for its next prompt."""
        assert isinstance(lease, MaskedLease)
        if not lease.verdict and request.phase > lease.answered:  # a repeated call does no harm
            try:
                self._take_answer(lease, request, refuse)
            except UpdateRefused as refusal:
                refuse(refusal)
        if lease.verdict or request.phase == pb.PHASE_UNMASKING:
            return pb.ExchangeReply(refusal=lease.verdict)
        if not lease.is_asked(lease.answered + 1):
            await self._news.wait(hold, lease.client)
        return pb.ExchangeReply(prompt=lease.prompt if lease.is_asked(lease.answered + 1) else None)

    def drop(self, lease: Lease, cause: Cause) -> list[Effect]:
        if self._running and self._running.task == lease.task:
            self._running.unmasker.lose(lease.client)
        return super().drop(lease, cause)

    def collect(self, effect: Collect, now: float) -> list[Effect]:
        survey = _survey_name(task := next(iter(effect.owed.values())))
        pinned, entrants, self._entrants = self._journal.fixed_cohort(survey), self._entrants, {}
        leases = {client: entrants[client] for client in effect.owed if client in pinned or not pinned}
        if survey and len(leases) < max(2, len(pinned)):
            lacking = f"{listing(sorted({*pinned} - {*leases}))} again" if pinned else "two clients"
            if pinned and task.kind == "measure":
                lacking += '. If they are gone for good, start a new run with data.standardize = "site"'
            return self._coordinator.handle(CollectionFailed(f"their secure sum needs {lacking}"))
        is_of_few = task.kind == "evaluate" and task.scope != "holdout"  # only some clients have such data
        least = 0 if is_of_few else self._plan.course.experiment(task.round).round.min_clients or 0
        least = task.shares.survivors if task.shares else least
        self._running = _Attempt(leases, len(pinned) or least)
        return [
            Revoke(tuple(effect.owed.keys() - leases)),
            self._running.open_phase(now + self.schedule.deadline),
        ]

    def advance(self, now: float) -> list[Effect]:
        """Open the next phase for whoever has answered this one, or finish the sum."""
        running, self._running = self._running, None
        assert running is not None
        is_last = running.unmasker.phase is Phase.UNMASKING
        try:
            if is_last:
                self._coordinator.handle(Received(running.task, running.finish()))
                return self._coordinator.handle(Collected())
            running.unmasker.advance()
        except Abort as abort:
            return self._coordinator.handle(CollectionFailed(f"secure aggregation failed: {abort}"))
        if running.unmasker.phase is Phase.UNMASKING:  # on disk before any share is asked for
            self._journal.fix_cohort(running.unmasker.survivors, _survey_name(running.task))
        self._running = running
        return [running.open_phase(now + self.schedule.deadline)]

    @property
    def _pinned(self) -> tuple[str, ...]:
        return self._journal.fixed_cohort()

    def _take_answer(self, lease: MaskedLease, request: pb.ExchangeRequest, refuse: Refuse) -> None:
        if request.phase == pb.PHASE_KEYS:
            lease.take_keys(request)
            self._queue.put(partial(self._enter, lease), is_update=lease.task.kind == "train")
        elif lease.is_asked(request.phase) and request.phase != pb.PHASE_VECTOR:
            loop, malformed = asyncio.get_running_loop(), UpdateRefused("the shares are malformed")
            on_malformed = partial(loop.call_soon_threadsafe, refuse, malformed)
            self._queue.put(partial(self._take_shares, lease, dict(request.items), on_malformed))
        else:
            raise UpdateRefused("the answer came out of turn")
        lease.answered = request.phase

    def _enter(self, lease: MaskedLease) -> list[Effect]:
        if lease.revoked:
            return []
        self._entrants[lease.client] = lease
        return self._coordinator.handle(Arrived(lease.task, lease.client))

    def _take_shares(self, lease: Lease, items: Items, on_malformed: Callable[[], object]) -> list[Effect]:
        if (unmasker := self._unmasker_of(lease)) and not unmasker.take(lease.client, items):
            on_malformed()
        return []

    def _add(self, lease: Lease) -> list[Effect]:
        if unmasker := self._unmasker_of(lease):
            unmasker.add(lease.client, np.frombuffer(lease.upload.content(), np.uint8))
        lease.close()
        return []

    def _unmasker_of(self, lease: Lease) -> Unmasker | None:
        running = self._running
        if running and running.leases.get(lease.client) is lease and not lease.revoked:
            return running.unmasker
        return None
