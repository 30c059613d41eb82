"""How the server gets a round's updates from its leases to the coordinator."""

import logging
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial

from fedort.aggregation.schedules import Schedule
from fedort.coordinator.coordinator import RoundState
from fedort.coordinator.effects import Collect, Effect
from fedort.coordinator.events import Cause, Collected, Dropped, Invite, Received, Skip
from fedort.core.arrays import Array
from fedort.privacy.calibration import limits_of
from fedort.run.writer import Writer
from fedort.server.admission import Code, Denied
from fedort.server.leases import Lease, UpdateRefused
from fedort.server.roster import Roster
from fedort.server.waiting import Doorbell
from fedort.server.work_queue import WorkQueue
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol

log = logging.getLogger(__name__)

Refuse = Callable[[UpdateRefused], str]


class Collector:
    """The protocol for collecting updates, in its plain form: each is checked and summed as it comes.

    A subclass may take several steps instead. Methods that return effects run on the dispatcher's thread,
    apart from `invite`. That and the others run on the event loop.
    """

    lease_type: type[Lease] = Lease
    hides_updates = False  # whether nobody may learn one client's update from the sums

    def __init__(self, writer: Writer, queue: WorkQueue, news: Doorbell) -> None:
        self.attempt = 0  # how often the current round has started again, as the dispatcher reports it
        self._plan, self._journal, self._coordinator = writer.plan, writer.journal, writer.coordinator
        self._queue, self._news = queue, news
        privacy = writer.plan.experiment.privacy
        self._limits = limits_of(privacy) if privacy.has_limits else None

    @property
    def schedule(self) -> Schedule:
        """The schedule of the current round."""
        return self._plan.course.schedule(self._coordinator.checkpoint.round + 1)

    @property
    def deadline(self) -> float:
        """When `advance` is next due."""
        return math.inf

    def is_cohort_present(self, roster: Roster) -> bool:
        """Whether enough clients are connected for a full round."""
        return len(roster.training()) >= self.schedule.goal

    def is_short(self, roster: Roster, client: str) -> bool:
        """Whether a round has any use for this newcomer. Twice a cohort leaves room for over-selection."""
        last, limits = self._coordinator.checkpoint, self._limits
        # Those that may not train fill the roster too.
        idle = min(len(last.participation), self.schedule.goal * last.round) if limits else 0
        return len(roster) < 2 * self.schedule.goal + len(last.excluded) + idle

    def is_eligible(self, roster: Roster, client: str) -> bool:
        """Whether the limits let a client into the next round, by the run's record and by its own."""
        last, limits = self._coordinator.checkpoint, self._limits
        return not limits or (
            limits.admit(client, last) and limits.allow(roster.sent(client), last.round + 1)
        )

    def stall(self, roster: Roster) -> tuple[str, str]:
        """What the round lacks, if anything, and advice for the operator."""
        excluded = sum(client in roster for client in self._coordinator.checkpoint.excluded)
        ineligible = (
            sum(not self.is_eligible(roster, client) for client in roster.training()) if self._limits else 0
        )
        missing = self._coordinator.shortfall(max(0, len(roster.training()) - excluded - ineligible))
        if self._coordinator.state is RoundState.CANVASSING:
            missing = max(0, self.schedule.quorum - len(roster.training()))
        lacking = f"{missing} more of its clients" if missing else ""
        if missing and ineligible and self._coordinator.state is RoundState.TRAINING:
            lacking = f"{missing} more eligible clients, since the participation limits keep {ineligible} out"
        is_fixed = self._plan.experiment.privacy.noise == "distributed"
        way_out = "--skip-round" if excluded or is_fixed else "--set round.min_clients=N"
        return lacking, f"to go on without them, run: fedort steer {self._journal.folder} {way_out}"

    def invite(self, roster: Roster, now: float) -> list[Effect]:
        """Offer the round's open seats to the connected clients."""
        last, population = self._coordinator.checkpoint, self._plan.experiment.data.clients or math.inf
        is_everyone = self._limits and len(roster) >= population
        if is_everyone and sum(self.is_eligible(roster, c) for c in roster.training()) < self.schedule.quorum:
            # Only the passing of rounds makes anyone eligible, so waiting would never end.
            log.warning("round %d is given up: the participation limits keep too many out", last.round + 1)
            return self._coordinator.handle(Skip(last.excluded))
        excluded = set(last.excluded)
        return self._coordinator.handle(
            Invite(roster.clients(), now, lambda c: c not in excluded and self.is_eligible(roster, c))
        )

    def accept(self, lease: Lease, result: pb.Result) -> None:
        """Queue a complete upload to be summed, or raise UpdateRefused."""
        fold = partial(self._fold, lease, lease.checked_scalars(result), lease.checked_statistics(result))
        self._queue.put(fold, is_update=lease.task.kind == "train")

    async def exchange(
        self, lease: Lease, request: pb.ExchangeRequest, refuse: Refuse, hold: float
    ) -> pb.ExchangeReply:
        """Answer an Exchange call, which the plain form has no use for."""
        raise Denied(Code.INVALID_ARGUMENT, "malformed", protocol.NO_EXCHANGE)

    def drop(self, lease: Lease, cause: Cause) -> list[Effect]:
        """Give up on a lease."""
        lease.revoked = True  # an action for it may still be queued
        return self._coordinator.handle(Dropped(lease.task, lease.client, cause))

    def collect(self, effect: Collect, now: float) -> list[Effect]:
        """Obtain the updates that a closed round is owed. In the plain form, all have been summed."""
        return self._coordinator.handle(Collected())

    def advance(self, now: float) -> list[Effect]:
        """Take the next step of a collection that has several."""
        return []

    def _fold(self, lease: Lease, scalars: dict[str, float], statistics: Array | None) -> list[Effect]:
        if lease.revoked:
            return []
        with closing(lease):
            return self._coordinator.handle(Received(lease.task, lease.update(scalars, statistics)))
