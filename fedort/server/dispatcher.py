"""Drives the coordinator from what clients do.

RPC handlers only queue events. One task takes them in turn and runs them in a thread, so summing,
committing and evaluating neither block the RPCs nor get cut off when a caller hangs up.
"""

import asyncio
import logging
import math
import time
from dataclasses import replace

from fedort.coordinator.effects import Commit, Effect, Revoke
from fedort.core.errors import listing
from fedort.run.host import Host
from fedort.server.events import Events
from fedort.server.lease_manager import LeaseManager
from fedort.server.monitor import Monitor
from fedort.server.transfers import Published

log = logging.getLogger(__name__)

_GATHERING_SECONDS = 30.0  # how long a quorum waits for a whole cohort at the start, if there is no deadline
_SWEEP_SECONDS = 1.0
_LAG_SECONDS = 0.05  # a timer that is this late shows that the server is overloaded
_COMPLAINT_SECONDS = 30.0  # of being short of a quorum, before the log says so


class Dispatcher:
    def __init__(self, host: Host, monitor: Monitor) -> None:
        self._host = host
        self._events = Events(host.coordinator)
        self.desk = LeaseManager(host, monitor, self._events)
        self.stall = ""  # what the round is waiting for, while it cannot go on
        self._is_recovering = True
        self._next_complaint = self._gathered_by = math.inf

    async def start(self) -> None:
        await self._publish()
        await self._carry_out(self._host.recover(time.monotonic()))
        self._is_recovering = False
        self._watch_lag(time.monotonic())

    async def run(self) -> None:
        """Until the run is complete."""
        coordinator, desk, next_sweep = self._host.coordinator, self.desk, 0.0
        while not coordinator.finished:
            if (now := time.monotonic()) >= next_sweep:
                desk.sweep(now)
                next_sweep = now + _SWEEP_SECONDS
            if self._events:
                await self._carry_out(await asyncio.to_thread(self._events.work_off))
            elif now >= desk.secure.deadline:
                await self._carry_out(await asyncio.to_thread(desk.secure.advance, now))
                desk.news.ring_all()
            elif now >= coordinator.deadline:
                await self._carry_out(await asyncio.to_thread(self._pass_deadline, now))
            elif desk.survey.is_open and self._has_gathered(now):
                await asyncio.to_thread(desk.survey.close)
            elif (
                coordinator.open_seats
                and self._has_gathered(now)
                and (offer := coordinator.invite(desk.roster.clients(), now))
            ):
                await self._carry_out(offer)
            else:
                self._note_stall(now)
                await self._events.wait(min(next_sweep, coordinator.deadline, desk.secure.deadline) - now)

    def _watch_lag(self, since: float) -> None:
        now = time.monotonic()
        if now - since > _SWEEP_SECONDS + _LAG_SECONDS:
            self.desk.roster.excuse(now - since)
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._watch_lag, now)

    def _note_stall(self, now: float) -> None:
        coordinator = self._host.coordinator
        number, advice = coordinator.checkpoint.round + 1, "a lower round.min_clients would let it go on"
        resting = sum(client in self.desk.roster for client in coordinator.checkpoint.resting)
        missing = coordinator.shortfall(len(self.desk.roster) - resting)
        self.stall = f"round {number} needs {missing} more of its clients" * bool(missing)
        if coordinator.is_training and (
            absent := [c for c in coordinator.pinned if c not in self.desk.roster]
        ):
            self.stall = f"round {number} needs {listing(absent)} again"
            advice = "its unmasking had begun, so a sum without them would expose their updates"
        self._next_complaint = min(self._next_complaint, now + _COMPLAINT_SECONDS) if self.stall else math.inf
        if now > self._next_complaint:
            log.warning("%s; %s", self.stall, advice)
            self._next_complaint = now + 20 * _COMPLAINT_SECONDS

    def _has_gathered(self, now: float) -> bool:
        """Without this, the first few clients to connect would race through the run."""
        coordinator, roster = self._host.coordinator, self.desk.roster
        schedule = coordinator.schedule
        if len(roster) >= schedule.goal and all(client in roster for client in coordinator.pinned):
            self._gathered_by = -math.inf
        elif len(roster) >= schedule.quorum:
            patience = schedule.deadline if schedule.deadline < math.inf else _GATHERING_SECONDS
            self._gathered_by = min(self._gathered_by, now + patience)
        return now >= self._gathered_by

    def _pass_deadline(self, now: float) -> list[Effect]:
        coordinator = self._host.coordinator
        attempt, effects = coordinator.attempt, coordinator.tick(now)
        if coordinator.attempt > attempt:
            number, quorum = coordinator.checkpoint.round + 1, coordinator.schedule.quorum
            log.warning("round %d: fewer than %d updates came by the deadline; trying again", number, quorum)
        return effects

    async def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:  # one by one, so that revoked clients hear of it before a commit is through
            noted = self._note_counted(effect) if isinstance(effect, Commit) else effect
            if isinstance(effect, Commit) and effect.checkpoint.resting:
                log.warning("round %d is given up: its survivors cannot repeat it", effect.checkpoint.round)
            orders = await asyncio.to_thread(self._host.carry_out, [noted], time.monotonic)
            await self._publish()
            for order in orders:
                if isinstance(order, Revoke):
                    self.desk.revoke(order.clients)
                else:
                    self.desk.grant(order, self._is_recovering)

    def _note_counted(self, commit: Commit) -> Commit:
        """A device learns from its next lease whether the state that it made last is to be kept."""
        counted = {client: task.round for client, task in commit.tasks.items() if task.keeps_state}
        counted = self._host.coordinator.checkpoint.counted | counted
        return replace(commit, checkpoint=replace(commit.checkpoint, counted=counted))

    async def _publish(self) -> None:
        checkpoint = self._host.coordinator.checkpoint

        def describe() -> dict[str, Published]:
            aggregator = self._host.aggregator
            vectors, packings = aggregator.broadcast(checkpoint), {"weights": aggregator.download}
            return {name: Published.of(vector, packings.get(name)) for name, vector in vectors.items()}

        if checkpoint is not self.desk.newest or not self.desk.published:
            self.desk.published, self.desk.newest = await asyncio.to_thread(describe), checkpoint
