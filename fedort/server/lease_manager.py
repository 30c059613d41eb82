"""Where clients are dealt with: who is here, what each holds, and what becomes of its answers.

It runs on the event loop, and only checks things. Whatever touches the coordinator is queued as an event.
"""

import asyncio
import logging
import time
from contextlib import closing
from functools import partial
from typing import Literal

from fedort.coordinator.effects import Assign, Effect
from fedort.run.host import Host
from fedort.server.events import Events
from fedort.server.feature_statistics import FeatureStatistics
from fedort.server.leases import BlowUp, Expectations, Lease, UpdateRefused
from fedort.server.monitor import Monitor
from fedort.server.roster import HEARTBEAT_SECONDS, Claim, Roster
from fedort.server.secure import SecureSums
from fedort.server.transfers import Published, Spool
from fedort.server.waiting import Doorbell
from fedort.wire import federation_pb2 as pb

log = logging.getLogger(__name__)

Cause = Literal["lost", "failed", "diverged"]

_FAILURES: dict[int, tuple[Cause, str]] = {
    pb.FAILURE_DIVERGED: ("diverged", "diverged"),
    pb.FAILURE_OUT_OF_RANGE: ("failed", "has an update beyond privacy.range; raise that, and restart"),
    pb.FAILURE_DECLINED: ("failed", "declined: it asks for secure aggregation, or for a larger sum"),
}

_TRIM_SECONDS = 10.0
_BAR_SECONDS = 30.0  # after which a client whose update was refused may try the round again
_FAREWELL_SECONDS = 10.0  # of quiet, after which the server stops waiting to tell clients of the end
_LONGEST_FAREWELL_SECONDS = 300.0


class LeaseManager:
    def __init__(self, host: Host, monitor: Monitor, events: Events) -> None:
        self.host = host
        self.monitor = monitor
        self.roster = Roster()
        self.survey = FeatureStatistics(host)
        self.secure = SecureSums(host)
        self.news = Doorbell()
        self.leases: dict[str, Lease] = {}  # each client's latest
        self.end: pb.End | None = None
        self.newest = host.coordinator.checkpoint  # the one that is published
        self.published: dict[str, Published] = {}
        self._spool, self._next_trim = Spool(host.folder), 0.0
        self._expected = Expectations(
            host.bundle.manifest.digest,
            host.aggregator.upload,
            sum(field.most_values for field in host.bundle.signature if field.target),
            host.experiment.server,
            self._spool,
        )
        self._events = events

    def claim(self, request: pb.CheckInRequest) -> Claim:
        client, instance, now = request.caller.client_id, request.caller.instance, time.monotonic()
        if self.roster.hear(client, instance, now):
            return Claim.GRANTED
        claim = self.roster.claim(client, instance, now, request.earlier_instances)
        if claim is Claim.GRANTED:  # a new process, which inherits neither half an upload nor a failure
            log.info("client %s joined (%d connected)", client, len(self.roster))
            if lease := self.open_lease(client):
                lease.rewind()
            self._events.put(partial(self.host.coordinator.readmit, client))
        return claim

    def open_lease(self, client: str) -> Lease | None:
        lease = self.leases.get(client)
        return lease if lease and lease.verdict is None else None

    async def next_lease(self, client: str, hold: float) -> Lease | None:
        """The client's unfinished lease, waiting a little for one."""
        if (last := self.leases.get(client)) and last.keys:  # it has left that attempt's secrets behind
            self._lose(last, "gave up")
        if not self.open_lease(client) and self.end is None:
            await self.news.wait(hold, client)
        return self.open_lease(client)

    async def next_prompt(self, lease: Lease, hold: float) -> pb.Prompt | None:
        """What opens the phase after the one that the client has answered, waiting a little for it."""
        if not lease.is_asked(lease.answered + 1):
            await self.news.wait(hold, lease.client)
        return lease.prompt if lease.is_asked(lease.answered + 1) else None

    def exchange(self, lease: Lease, request: pb.ExchangeRequest) -> str:
        """Take a phase's answer. As with `report`, this says why it is refused, and a repeat does no harm."""
        if lease.verdict or request.phase <= lease.answered:
            return lease.verdict or ""
        try:
            if request.phase == pb.PHASE_KEYS:
                lease.take_keys(request)
                self._events.put(partial(self.secure.enter, lease), is_update=True)
            elif lease.is_asked(request.phase) and request.phase != pb.PHASE_VECTOR:
                malformed = partial(self._refuse, lease, UpdateRefused("the shares are malformed"))
                refuse = partial(asyncio.get_running_loop().call_soon_threadsafe, malformed)
                self._events.put(partial(self.secure.take, lease, dict(request.items), refuse))
            else:
                raise UpdateRefused("the answer came out of turn")
        except UpdateRefused as refusal:
            return self._refuse(lease, refusal)
        lease.answered = request.phase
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
        except UpdateRefused as refusal:
            return self._refuse(lease, refusal)
        if lease.task.masking:
            lease.answered = pb.PHASE_VECTOR
            self._events.put(partial(self.secure.add, lease))
        else:
            self._events.put(partial(self._fold, lease, scalars), is_update=lease.task.kind == "train")
        return ""

    def drop(self, client: str, why: str) -> None:
        if self.end is None:
            log.info("client %s %s", client, why)
        if (lease := self.leases.get(client)) and (lease.verdict is None or lease.keys):
            self._lose(lease, why)
        self.roster.remove(client)
        self.survey.forget(client)

    def fail(self, error: OSError) -> None:
        """End the run with an error that a handler met."""

        def raising() -> list[Effect]:
            raise error

        self._events.put(raising)

    def grant(self, assignment: Assign, is_recovering: bool) -> None:
        task, now = assignment.task, time.monotonic()
        for client in assignment.clients:
            if client not in self.roster and not is_recovering:  # it has left since it reported
                self._events.put(partial(self.host.coordinator.release, task, client, "lost"))
                continue
            counted = self.newest.counted.get(client, 0)
            self.leases[client] = Lease(client, task, self.published, counted, self._expected)
            self.roster.expect(client, now)
            self.news.ring(client)

    def revoke(self, clients: tuple[str, ...]) -> None:
        for client in clients:
            if lease := self.leases.pop(client, None):
                lease.revoked = True
                lease.close()
                self.news.ring(client)

    def sweep(self, now: float) -> None:
        if now >= self._next_trim:
            self._spool.trim()
            self._next_trim = now + _TRIM_SECONDS
        for client in self.roster.silent(now):
            self.drop(client, "fell silent")
        for client in [c for c, lease in self.leases.items() if c not in self.roster and not lease.downloads]:
            del self.leases[client]

    async def farewell(self, error: str = "") -> None:
        """Tell every live client that the run is over, and let them fetch the last model."""
        self.end = pb.End(error=error)
        self.news.ring_all()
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
        self._spool.close()

    def _fold(self, lease: Lease, scalars: dict[str, float]) -> list[Effect]:
        if lease.revoked:
            return []
        with closing(lease):
            return self.host.coordinator.receive(lease.task, lease.update(scalars))

    def _lose(self, lease: Lease, why: str) -> None:
        if lease.verdict is None:
            self.monitor.note_refusal("lost", f"{why} during round {lease.task.round}", lease.client)
        self._release(lease, "lost")
        del self.leases[lease.client]

    def _refuse(self, lease: Lease, refusal: UpdateRefused) -> str:
        lease.verdict = str(refusal)
        cause: Cause = "diverged" if isinstance(refusal, BlowUp) else "failed"
        self._give_up(lease, cause, "update", f"was refused: {refusal}")
        return lease.verdict

    def _give_up(self, lease: Lease, cause: Cause, reason: str, what: str) -> None:
        coordinator, task, client = self.host.coordinator, lease.task, lease.client
        log.warning("round %d: client %s %s", task.round, client, what)
        self.monitor.note_refusal(reason, f"round {task.round}: {what}", client)
        self._release(lease, cause)
        asyncio.get_running_loop().call_later(
            _BAR_SECONDS, self._events.put, partial(coordinator.readmit, client)
        )

    def _release(self, lease: Lease, cause: Cause) -> None:
        if lease.answered < pb.PHASE_VECTOR:  # or else its upload is waiting to be summed
            lease.close()

        def release() -> list[Effect]:
            lease.revoked = True  # its keys may still be waiting their turn
            self.secure.lose(lease.task, lease.client)
            return self.host.coordinator.release(lease.task, lease.client, cause)

        self._events.put(release)
