"""Manages the server's leases: which clients are connected, what task each holds, and how it ends.

It runs on the event loop, and only checks things. Whatever touches the coordinator goes on the work queue.
"""

import asyncio
import logging
import time
from functools import partial

from fedort.coordinator.effects import Assign, Effect, Revoke
from fedort.coordinator.events import Cause, Dropped, Readmitted
from fedort.core.errors import listing
from fedort.core.text import duration
from fedort.run.writer import Writer
from fedort.server.feature_statistics import FeatureStatistics
from fedort.server.leases import BlowUp, Lease, UpdateRefused
from fedort.server.monitor import Monitor
from fedort.server.roster import HEARTBEAT_SECONDS, Claim, Roster
from fedort.server.secure import make_collector
from fedort.server.transfers import Published, Spool
from fedort.server.waiting import Doorbell
from fedort.server.work_queue import WorkQueue
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol

log = logging.getLogger(__name__)

_TRIM_SECONDS = 10.0
_BAR_SECONDS = 30.0  # after which a client whose update was refused may try the round again
_FAREWELL_SECONDS = 10.0  # of quiet, after which the server stops waiting to tell clients of the end
_LONGEST_FAREWELL_SECONDS = 300.0
_RETURN_HEARTBEATS = 1.5  # within which clients find a server that has restarted


class LeaseManager:
    """Grants, revokes and expires leases, and passes their results to the collector."""

    def __init__(self, writer: Writer, monitor: Monitor) -> None:
        self.writer = writer
        self.monitor = monitor
        seed, evaluation = writer.plan.experiment.seed, writer.plan.experiment.evaluation
        self.roster = Roster(partial(evaluation.is_unseen, seed=seed) if evaluation.unseen_clients else None)
        self.news = Doorbell()  # wakes the calls that wait for a lease or for the collector
        self.queue = WorkQueue(writer.coordinator)
        self.collector = make_collector(writer, self.queue, self.news)
        self.statistics = FeatureStatistics(writer, self.collector.hides_updates)
        self.leases: dict[str, Lease] = {}  # each client's latest
        self.end: pb.End | None = None
        self.newest = writer.coordinator.checkpoint  # the one that is published
        self.published: dict[str, Published] = {}
        self.upcoming: Published | None = None  # the weights of a round that is being committed
        self._spool, self._next_trim = Spool(writer.journal.folder), 0.0
        returning = _RETURN_HEARTBEATS * HEARTBEAT_SECONDS if self.newest.round else 0
        self._all_back_at = time.monotonic() + returning

    def claim(self, request: pb.CheckInRequest) -> Claim:
        """Register a check-in under its client id, unless another live process holds that."""
        client, instance, now = request.caller.client_id, request.caller.instance, time.monotonic()
        if self.roster.hear(client, instance, now):
            return Claim.GRANTED
        claim = self.roster.claim(client, instance, now, request.earlier_instances)
        if claim is Claim.GRANTED:  # a new process, which inherits neither half an upload nor a failure
            log.info("client %s joined (%d connected)", client, len(self.roster))
            self.monitor.site(client).absence = ""
            if lease := self.open_lease(client):
                lease.rewind()
            self.queue.send(Readmitted(client))
        return claim

    def open_lease(self, client: str) -> Lease | None:
        """The client's lease, if it has yet to report on it."""
        lease = self.leases.get(client)
        return lease if lease and lease.verdict is None else None

    async def next_lease(self, client: str, hold: float) -> Lease | None:
        """The client's open lease, waiting up to `hold` seconds for one."""
        if (last := self.leases.get(client)) and last.is_engaged:  # by checking in, it has abandoned that
            self._lose(last, "gave up")
        if not self.open_lease(client) and self.end is None:
            await self.news.wait(hold, client)
        return self.open_lease(client)

    def report(self, lease: Lease, request: pb.ReportRequest) -> str:
        """Take a client's result or failure. Returns why it is refused, or else an empty string.

        A repeated report gets the same answer.
        """
        if lease.verdict is not None:
            return lease.verdict
        lease.verdict = ""
        if request.WhichOneof("outcome") != "result":
            cause: Cause = "diverged" if request.failure == pb.FAILURE_DIVERGED else "failed"
            self._give_up(lease, cause, cause, protocol.FAILURES.get(request.failure, "failed"))
            return ""
        try:
            lease.check_upload(request.result)
            self.collector.accept(lease, request.result)
        except UpdateRefused as refusal:
            return self.refuse(lease, refusal)
        lease.is_accepted = True
        return ""

    def refuse(self, lease: Lease, refusal: UpdateRefused) -> str:
        """Give up on a lease whose client has sent something unusable. Returns the verdict."""
        lease.verdict = str(refusal)
        cause: Cause = "diverged" if isinstance(refusal, BlowUp) else "failed"
        self._give_up(lease, cause, "update", f"was refused: {refusal}")
        return lease.verdict

    def drop(self, client: str, why: str, is_fault: bool = False) -> None:
        """Remove a client from the roster, and give up on its task."""
        if self.end is None:
            log.log(logging.WARNING if is_fault else logging.INFO, "client %s %s", client, why)
        lease = self.leases.get(client)
        if is_fault and self.end is None and not self.open_lease(client):
            self.monitor.note_refusal("silent", why, client)
        if lease and (lease.verdict is None or lease.is_engaged):
            self._lose(lease, why)
        self.note_heard(client)
        self.monitor.site(client).absence = why
        self.roster.remove(client)
        self.statistics.reports.pop(client, None)

    def note_abstention(self, caller: pb.Caller, why: str) -> None:
        """Record why a client stays out of the run."""
        client, known = caller.client_id, self.monitor.history.sites.get(caller.client_id)
        if self.roster.hear(client, caller.instance, time.monotonic()):
            self.drop(client, why)
        elif client in self.roster:  # another process holds the id
            return
        elif known and known.absence == why:
            known.last_heard = time.time()
            return
        else:
            log.info("client %s %s", client, why)
        site = self.monitor.site(client)
        site.absence, site.last_heard = why, time.time()
        if caller.abstention != pb.ABSTENTION_AWAITS_APPROVAL:
            self.monitor.note_refusal("declined", why, client)

    def note_heard(self, client: str) -> None:
        """Bring the time of the client's last call into its record."""
        if (heard := self.roster.heard(client)) is not None:
            self.monitor.site(client).last_heard = time.time() - time.monotonic() + heard

    def fail(self, error: OSError) -> None:
        """End the run with an error that a handler met."""

        def raising() -> list[Effect]:
            raise error

        self.queue.put(raising)

    def grant(self, assignment: Assign, is_recovering: bool) -> None:
        """Give each of the assignment's clients a lease, and wake its check-in."""
        task, now = assignment.task, time.monotonic()
        for client in assignment.clients:
            if client not in self.roster and not is_recovering:  # it has left since it reported
                self.queue.send(Dropped(task, client, "lost"))
                continue
            counted, plan = self.newest.counted.get(client, 0), self.writer.plan
            lease = self.collector.lease_type(client, task, self.published, counted, plan, self._spool)
            self.leases[client] = lease
            self.monitor.site(client).invited += task.kind == "train"
            self.roster.expect(client, now)
            self.news.ring(client)

    def revoke(self, effect: Revoke) -> None:
        """Cancel the clients' leases, and record who was late."""
        late = [self.leases[c] for c in effect.clients if c in self.leases and self.leases[c].is_awaited]
        for overdue in late if effect.missed else ():
            self.monitor.site(overdue.client).late += 1
            if effect.missed == "deadline":
                missed = f"round {overdue.task.round}: missed the deadline while {overdue.stage}"
                self.monitor.note_refusal("late", missed, overdue.client)
        if late and effect.missed == "deadline":
            log.warning(
                "round %d: %s missed the deadline", late[0].task.round, listing(x.client for x in late)
            )
        for client in effect.clients:
            if lease := self.leases.pop(client, None):
                lease.revoked = True
                lease.close()
                self.news.ring(client)

    def sweep(self, now: float) -> None:
        """Drop silent clients, and free the leases and files that are no longer needed."""
        if now >= self._next_trim:
            self._spool.trim()
            self._next_trim = now + _TRIM_SECONDS
        for client in self.roster.silent(now):
            self.drop(client, "fell silent", is_fault=True)
        if most := self.writer.plan.experiment.server.max_stall:
            for client in [
                c for c, lease in self.leases.items() if lease.is_awaited and lease.stalled > most
            ]:
                self.drop(client, f"made no progress for {duration(most)}", is_fault=True)
        for client in [c for c, lease in self.leases.items() if c not in self.roster and not lease.downloads]:
            del self.leases[client]

    async def farewell(self, error: str = "") -> None:
        """Tell every live client that the run is over, and let them fetch the last model."""
        self.end = pb.End(error=error)
        self.news.ring_all()
        grace = _RETURN_HEARTBEATS * HEARTBEAT_SECONDS
        expecting, start = bool(self.roster), time.monotonic()
        busy_at, seen = start, (self.monitor.traffic["down"], len(self.roster))
        while (now := time.monotonic()) < start + _LONGEST_FAREWELL_SECONDS:
            # The first clients back may finish a resumed run before the others have found the server.
            if expecting and not self.roster and now > self._all_back_at:
                return
            if (activity := (self.monitor.traffic["down"], len(self.roster))) != seen:
                busy_at, seen = now, activity
            if now > busy_at + (_FAREWELL_SECONDS + self.roster.slack if expecting or self.roster else grace):
                return
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for lease in self.leases.values():
            lease.close()
        self.leases = {}
        self.news.ring_all()
        self._spool.close()

    def _lose(self, lease: Lease, why: str) -> None:
        if lease.verdict is None:
            self.monitor.note_failure(lease.client, "lost", f"{why} during round {lease.task.round}")
        self._release(lease, "lost")
        del self.leases[lease.client]

    def _give_up(self, lease: Lease, cause: Cause, reason: str, what: str) -> None:
        task, client = lease.task, lease.client
        log.warning("round %d: client %s %s", task.round, client, what)
        self.monitor.note_failure(client, reason, f"round {task.round}: {what}")
        self._release(lease, cause)
        asyncio.get_running_loop().call_later(_BAR_SECONDS, self.queue.send, Readmitted(client))

    def _release(self, lease: Lease, cause: Cause) -> None:
        if not lease.is_accepted:
            lease.close()
        self.queue.put(partial(self.collector.drop, lease, cause))
