"""Drives the coordinator from what clients do.

RPC handlers only queue events. One task takes them in turn and runs them in a thread, so summing,
committing and evaluating neither block the RPCs nor get cut off when a caller hangs up.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from fedort.coordinator.effects import Assign, Commit, Effect, Revoke
from fedort.core.errors import listing
from fedort.host import Host
from fedort.server.leases import BlowUp, Expectations, Lease, Refusal
from fedort.server.monitor import Monitor
from fedort.server.roster import HEARTBEAT_SECONDS, Claim, Roster
from fedort.server.secure import SecureSums
from fedort.server.survey import Survey
from fedort.server.transfers import Published
from fedort.server.waiting import Doorbell
from fedort.wire import federation_pb2 as pb

log = logging.getLogger(__name__)

Event = Callable[[], list[Effect]]
Cause = Literal["lost", "failed", "diverged"]

_FAILURES: dict[int, tuple[Cause, str]] = {
    pb.FAILURE_DIVERGED: ("diverged", "diverged"),
    pb.FAILURE_OUT_OF_RANGE: ("failed", "has an update beyond privacy.range; raise that, and restart"),
    pb.FAILURE_DECLINED: ("failed", "declined the terms of secure aggregation; its own log says why"),
}

_GATHERING_SECONDS = 30.0  # how long a quorum waits for a whole cohort at the start, if there is no deadline
_BAR_SECONDS = 30.0  # after which a client whose update was refused may try the round again
_SWEEP_SECONDS = 1.0
_LAG_SECONDS = 0.05  # a timer that is this late shows that the server is overloaded
_COMPLAINT_SECONDS = 30.0  # of being short of a quorum, before the log says so
_FAREWELL_SECONDS = (
    10.0  # of quiet, after which the server stops waiting to tell clients that the run is over
)
_LONGEST_FAREWELL_SECONDS = 300.0


class Dispatcher:
    def __init__(self, host: Host, monitor: Monitor) -> None:
        self.host = host
        self.monitor = monitor
        self.roster = Roster()
        self.survey = Survey(host)
        self.leases: dict[str, Lease] = {}  # each client's latest
        self.end: pb.End | None = None
        self.newest = host.coordinator.checkpoint  # the one that is published
        self.published: dict[str, Published] = {}
        self.stall = ""  # what the round is waiting for, while it cannot go on
        self._expected = Expectations(
            host.bundle.manifest.digest,
            host.aggregator.upload,
            sum(field.most_values for field in host.bundle.signature if field.target),
            host.experiment.server,
            host.folder,
        )
        self._secure = SecureSums(host)
        self._is_recovering = True
        self._next_complaint = math.inf
        self._events: deque[Event] = deque()
        self._updates: deque[Event] = deque()  # these wait while a round is evaluated
        self._gathered_by = math.inf
        self._next_sweep = 0.0
        self._work = Doorbell()
        self._news = Doorbell()

    async def start(self) -> None:
        await self._publish()
        await self._carry_out(self.host.recover(time.monotonic()))
        self._is_recovering = False
        self._watch_lag(time.monotonic())

    async def run(self) -> None:
        """Until the run is complete."""
        coordinator = self.host.coordinator
        while not coordinator.finished:
            now = time.monotonic()
            self._sweep(now)
            if self._next_queue():
                await self._carry_out(await asyncio.to_thread(self._work_off))
            elif now >= self._secure.deadline:
                await self._carry_out(await asyncio.to_thread(self._secure.advance, now))
                self._news.ring_all()
            elif now >= coordinator.deadline:
                await self._carry_out(await asyncio.to_thread(self._pass_deadline, now))
            elif self.survey.is_open and self._has_gathered(now):
                await asyncio.to_thread(self.survey.close)
            elif (
                coordinator.open_seats
                and self._has_gathered(now)
                and (offer := coordinator.invite(self.roster.clients(), now))
            ):
                await self._carry_out(offer)
            else:
                self._note_stall(now)
                await self._work.wait(
                    min(self._next_sweep, coordinator.deadline, self._secure.deadline) - now
                )

    async def farewell(self, error: str = "") -> None:
        """Tell every live client that the run is over, and let them fetch the last model."""
        self.end = pb.End(error=error)
        self._news.ring_all()
        # With nobody here, a little grace for clients that are reconnecting to a restarted server.
        patience = _FAREWELL_SECONDS + self.roster.slack if self.roster else 1.5 * HEARTBEAT_SECONDS
        expecting, start = bool(self.roster), time.monotonic()
        busy_at, sent = start, self.monitor.traffic["down"]
        while (self.roster or not expecting) and (
            now := time.monotonic()
        ) < start + _LONGEST_FAREWELL_SECONDS:
            if self.monitor.traffic["down"] != sent:
                busy_at, sent = now, self.monitor.traffic["down"]
            if now > busy_at + patience:
                return
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for lease in self.leases.values():
            lease.close()

    def fail(self, error: OSError) -> None:
        """End the run with an error that a handler met."""

        def raising() -> list[Effect]:
            raise error

        self._queue(raising)

    def claim(self, request: pb.CheckInRequest) -> Claim:
        client, instance, now = request.caller.client_id, request.caller.instance, time.monotonic()
        if self.roster.hear(client, instance, now):
            return Claim.GRANTED
        claim = self.roster.claim(client, instance, now, request.earlier_instances)
        if claim is Claim.GRANTED:  # a new process, which inherits neither half an upload nor a failure
            log.info("client %s joined (%d connected)", client, len(self.roster))
            if lease := self.open_lease(client):
                lease.rewind()
            self._queue(partial(self.host.coordinator.readmit, client))
        return claim

    def open_lease(self, client: str) -> Lease | None:
        lease = self.leases.get(client)
        return lease if lease and lease.verdict is None else None

    async def next_lease(self, client: str, hold: float) -> Lease | None:
        """The client's unfinished lease, waiting a little for one."""
        if (last := self.leases.get(client)) and last.keys:  # it has left that attempt's secrets behind
            self._lose(last, "gave up")
        if not self.open_lease(client) and self.end is None:
            await self._news.wait(hold, client)
        return self.open_lease(client)

    async def next_prompt(self, lease: Lease, hold: float) -> pb.Prompt | None:
        """What opens the phase after the one that the client has answered, waiting a little for it."""
        if not lease.is_asked(lease.answered + 1):
            await self._news.wait(hold, lease.client)
        return lease.prompt if lease.is_asked(lease.answered + 1) else None

    def exchange(self, lease: Lease, request: pb.ExchangeRequest) -> str:
        """Take a phase's answer. As with `report`, this says why it is refused, and a repeat does no harm."""
        if lease.verdict or request.phase <= lease.answered:
            return lease.verdict or ""
        try:
            if request.phase == pb.PHASE_KEYS:
                lease.take_keys(request)
                self._updates.append(partial(self._secure.enter, lease))
            elif lease.is_asked(request.phase) and request.phase != pb.PHASE_VECTOR:
                self._events.append(partial(self._secure.take, lease, dict(request.items)))
            else:
                raise Refusal("the answer came out of turn")
        except Refusal as refusal:
            return self._refuse(lease, refusal)
        lease.answered = request.phase
        self._work.ring()
        return ""

    def report(self, lease: Lease, request: pb.ReportRequest) -> str:
        """Why the update is refused, if it is. A repeated report gets the same answer."""
        if lease.verdict is not None:
            return lease.verdict
        lease.verdict = ""
        if request.WhichOneof("outcome") != "result":
            cause, what = _FAILURES.get(request.failure, ("failed", "failed"))
            self._give_up(lease, cause, cause, what)
            return ""
        try:
            scalars = lease.check(request.result)
        except Refusal as refusal:
            return self._refuse(lease, refusal)
        if lease.task.masking:
            lease.answered = pb.PHASE_VECTOR
            self._queue(partial(self._secure.add, lease))
        else:
            queue = self._updates if lease.task.kind == "train" else self._events
            queue.append(partial(self._fold, lease, scalars))
            self._work.ring()
        return ""

    def drop(self, client: str, why: str) -> None:
        if self.end is None:
            log.info("client %s %s", client, why)
        if (lease := self.leases.get(client)) and (lease.verdict is None or lease.keys):
            self._lose(lease, why)
        self.roster.remove(client)
        self.survey.forget(client)

    def _lose(self, lease: Lease, why: str) -> None:
        if lease.verdict is None:  # or else its upload is waiting to be summed
            lease.close()
            self.monitor.note_refusal("lost", f"{why} during round {lease.task.round}", lease.client)
        self._release(lease, "lost")
        del self.leases[lease.client]

    def _release(self, lease: Lease, cause: Cause) -> None:
        def release() -> list[Effect]:
            lease.revoked = True  # its keys may still be waiting their turn
            self._secure.lose(lease.task, lease.client)
            return self.host.coordinator.release(lease.task, lease.client, cause)

        self._queue(release)

    def _queue(self, event: Event) -> None:
        self._events.append(event)
        self._work.ring()

    def _next_queue(self) -> deque[Event] | None:
        return self._events or (self._updates if self.host.coordinator.is_training else None)

    def _work_off(self) -> list[Effect]:
        """As many events as there are, up to the first with effects."""
        for _ in range(len(self._events) + len(self._updates)):
            if (queue := self._next_queue()) and (effects := queue.popleft()()):
                return effects
        return []

    def _sweep(self, now: float) -> None:
        if now < self._next_sweep:
            return
        for client in self.roster.silent(now):
            self.drop(client, "fell silent")
        self._next_sweep = now + _SWEEP_SECONDS
        for client in [c for c, lease in self.leases.items() if c not in self.roster and not lease.downloads]:
            del self.leases[client]

    def _watch_lag(self, since: float) -> None:
        now = time.monotonic()
        if now - since > _SWEEP_SECONDS + _LAG_SECONDS:
            self.roster.excuse(now - since)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._watch_lag, now)

    def _note_stall(self, now: float) -> None:
        coordinator = self.host.coordinator
        number, advice = coordinator.checkpoint.round + 1, "a lower round.min_clients would let it go on"
        resting = sum(client in self.roster for client in coordinator.checkpoint.resting)
        missing = coordinator.shortfall(len(self.roster) - resting)
        self.stall = f"round {number} needs {missing} more of its clients" * bool(missing)
        if coordinator.is_training and (absent := [c for c in coordinator.pinned if c not in self.roster]):
            self.stall = f"round {number} needs {listing(absent)} again"
            advice = "its unmasking had begun, so a sum without them would expose their updates"
        self._next_complaint = min(self._next_complaint, now + _COMPLAINT_SECONDS) if self.stall else math.inf
        if now > self._next_complaint:
            log.warning("%s; %s", self.stall, advice)
            self._next_complaint = now + 20 * _COMPLAINT_SECONDS

    def _has_gathered(self, now: float) -> bool:
        """Without this, the first few clients to connect would race through the run."""
        schedule = self.host.coordinator.schedule
        if len(self.roster) >= schedule.goal:
            self._gathered_by = -math.inf
        elif len(self.roster) >= schedule.quorum:
            patience = schedule.deadline if schedule.deadline < math.inf else _GATHERING_SECONDS
            self._gathered_by = min(self._gathered_by, now + patience)
        return now >= self._gathered_by

    def _pass_deadline(self, now: float) -> list[Effect]:
        coordinator = self.host.coordinator
        attempt, effects = coordinator.attempt, coordinator.tick(now)
        if coordinator.attempt > attempt:
            number, quorum = coordinator.checkpoint.round + 1, coordinator.schedule.quorum
            log.warning("round %d: fewer than %d updates came by the deadline; trying again", number, quorum)
        return effects

    async def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:  # one by one, so that revoked clients hear of it before a commit is through
            noted = self._note_counted(effect) if isinstance(effect, Commit) else effect
            orders = await asyncio.to_thread(self.host.carry_out, [noted], time.monotonic)
            await self._publish()
            for order in orders:
                if isinstance(order, Revoke):
                    self._revoke(order.clients)
                else:
                    self._grant(order)

    def _note_counted(self, commit: Commit) -> Commit:
        """A device learns from its next lease whether the state that it made last is to be kept."""
        counted = {client: task.round for client, task in commit.tasks.items() if task.keeps_state}
        counted = self.host.coordinator.checkpoint.counted | counted
        return replace(commit, checkpoint=replace(commit.checkpoint, counted=counted))

    async def _publish(self) -> None:
        checkpoint = self.host.coordinator.checkpoint

        def describe() -> dict[str, Published]:
            aggregator = self.host.aggregator
            vectors, packings = aggregator.broadcast(checkpoint), {"weights": aggregator.download}
            return {name: Published.of(vector, packings.get(name)) for name, vector in vectors.items()}

        if checkpoint is not self.newest or not self.published:
            self.published, self.newest = await asyncio.to_thread(describe), checkpoint

    def _revoke(self, clients: tuple[str, ...]) -> None:
        for client in clients:
            if lease := self.leases.pop(client, None):
                lease.revoked = True
                lease.close()
                self._news.ring(client)

    def _grant(self, assignment: Assign) -> None:
        task, now = assignment.task, time.monotonic()
        for client in assignment.clients:
            if client not in self.roster and not self._is_recovering:  # it has left since it reported
                self._queue(partial(self.host.coordinator.release, task, client, "lost"))
                continue
            counted = self.newest.counted.get(client, 0)
            self.leases[client] = Lease(client, task, self.published, counted, self._expected)
            self.roster.expect(client, now)
            self._news.ring(client)

    def _fold(self, lease: Lease, scalars: dict[str, float]) -> list[Effect]:
        if lease.revoked:
            return []
        update = lease.update(scalars)
        lease.close()
        return self.host.coordinator.receive(lease.task, update)

    def _refuse(self, lease: Lease, refusal: Refusal) -> str:
        lease.verdict = str(refusal)
        cause: Cause = "diverged" if isinstance(refusal, BlowUp) else "failed"
        self._give_up(lease, cause, "update", f"was refused: {refusal}")
        return lease.verdict

    def _give_up(self, lease: Lease, cause: Cause, reason: str, what: str) -> None:
        coordinator, task, client = self.host.coordinator, lease.task, lease.client
        lease.close()
        log.warning("round %d: client %s %s", task.round, client, what)
        self.monitor.note_refusal(reason, f"round {task.round}: {what}", client)
        self._release(lease, cause)
        asyncio.get_running_loop().call_later(_BAR_SECONDS, self._queue, partial(coordinator.readmit, client))
