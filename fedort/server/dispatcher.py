"""The server's loop around the coordinator.

RPC handlers only queue work. One task takes it in turn and runs it in a thread, so summing, committing and
evaluating neither block the RPCs nor get cut off when a caller hangs up.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable

import numpy as np

from fedort.coordinator.coordinator import RoundState
from fedort.coordinator.effects import (
    Assign,
    Collect,
    Commit,
    Effect,
    Measured,
    Record,
    Retry,
    Revoke,
    Unanswered,
)
from fedort.coordinator.events import Canvass, Measure, Tick
from fedort.rounds.messages import Checkpoint
from fedort.rounds.program import PROGRAM
from fedort.run.writer import Writer
from fedort.server.lateness import Lateness
from fedort.server.lease_manager import LeaseManager
from fedort.server.monitor import Monitor
from fedort.server.steering import steer
from fedort.server.transfers import Published
from fedort.store.requests import Requests

log = logging.getLogger(__name__)

_GATHERING_SECONDS = 30.0  # how long a quorum waits for a whole cohort at the start, if there is no deadline
_EARLY_BYTES = 2**22  # below which a download is too short to be worth another check-in
_RETRY_SECONDS = 5.0  # before the clients are asked again for a survey that the run cannot do without
_SWEEP_SECONDS = 1.0
_LAG_SECONDS = 0.05  # a timer that is this late shows that the server is overloaded


class Dispatcher:
    """Feeds the coordinator with queued work, deadlines and invitations, and carries out its effects."""

    def __init__(self, writer: Writer, monitor: Monitor) -> None:
        self._writer, self._coordinator = writer, writer.coordinator
        self.manager = LeaseManager(writer, monitor)
        self._queue, self.collector = self.manager.queue, self.manager.collector
        self.lateness, self._monitor = Lateness(self.manager), monitor
        self._requests = Requests(writer.journal.folder)
        self._is_recovering = True
        program = writer.plan.channels.encoded_program
        self._program = {PROGRAM: Published.of(np.frombuffer(program, np.uint8))} if program else {}
        self._gathered_by = self._complete_by = math.inf
        self._retried = -math.inf

    async def start(self) -> None:
        """Publish the current weights, and finish any round that an earlier process left unrecorded."""
        await self._publish()
        if self.manager.statistics.is_masked:
            self._coordinator.handle(Measure(self.manager.statistics.count))
        await self._carry_out(self._writer.recover(time.monotonic()))
        self._is_recovering = False

    async def run(self, is_wanted: Callable[[], bool]) -> bool:
        """Drive the coordinator until the run is complete (True), or is no longer wanted (False)."""
        coordinator, collector, manager, next_sweep = self._coordinator, self.collector, self.manager, 0.0
        while coordinator.state is not RoundState.FINISHED:
            if (now := time.monotonic()) >= next_sweep:
                if not is_wanted():
                    return False
                next_sweep = now + _SWEEP_SECONDS
                await self._sweep(now)
            elif self._queue:
                await self._carry_out(await asyncio.to_thread(self._queue.work_off))
            elif self._writer.is_detour_due:
                await self._carry_out(await asyncio.to_thread(self._take_detour))
            elif now >= collector.deadline:
                await self._carry_out(await asyncio.to_thread(collector.advance, now))
                manager.news.ring_all()
            elif now >= coordinator.deadline:
                await self._carry_out(await asyncio.to_thread(coordinator.handle, Tick(now)))
            elif manager.statistics.is_open and not manager.statistics.is_masked and self._has_gathered(now):
                await asyncio.to_thread(manager.statistics.close)
            elif coordinator.state is RoundState.CANVASSING and self._may_canvass(now):
                await self._carry_out(coordinator.handle(Canvass(manager.roster.clients(), now)))
            elif (
                coordinator.open_seats
                and self._has_gathered(now)
                and (effects := collector.invite(manager.roster, now))
            ):
                await self._carry_out(effects)
            else:
                self.lateness.note_stall(now)
                await self._queue.wait(min(next_sweep, coordinator.deadline, collector.deadline) - now)
        return True

    async def watch_lag(self) -> None:
        """Keep clients from being dropped for a silence during which the server could not listen."""
        while True:
            since = time.monotonic()
            await asyncio.sleep(_SWEEP_SECONDS)
            if (slept := time.monotonic() - since) > _SWEEP_SECONDS + _LAG_SECONDS:
                self.manager.roster.excuse(slept)

    async def _sweep(self, now: float) -> None:
        self.manager.sweep(now)
        self.lateness.complain(now)
        if self._coordinator.state is not RoundState.COLLECTING:  # a sum that has begun is finished first
            for key, request in self._requests.pending():
                await self._carry_out(await asyncio.to_thread(steer, self._writer, key, request))

    def _take_detour(self) -> list[Effect]:
        return self._coordinator.handle(self._writer.detour())

    async def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Assign():
                    await asyncio.to_thread(self._writer.note_assignment, effect)
                    self.lateness.note_progress()
                    self.manager.grant(effect, self._is_recovering)
                case Revoke():
                    self.manager.revoke(effect)
                case Retry():
                    self.collector.attempt, self._retried = effect.attempt, time.monotonic()
                    retry = f"round {self._writer.journal.recorded + 1}: {effect.reason}; trying again"
                    log.warning("%s", retry)
                    self._monitor.note_incident("retry", retry)
                case Measured():
                    await asyncio.to_thread(self.manager.statistics.close, effect.total)
                    self.collector.attempt = 0
                case Collect() | Commit() | Record() | Unanswered():
                    following = await asyncio.to_thread(
                        self._finish_round, effect, asyncio.get_running_loop()
                    )
                    await self._publish()  # not before, since recording may take the round back
                    await self._carry_out(following)
                    if self._coordinator.state is RoundState.COLLECTING:  # it has more to ask the clients
                        self.manager.news.ring_all()
                    else:
                        self.collector.attempt = 0

    def _finish_round(self, effect: Effect, loop: asyncio.AbstractEventLoop) -> list[Effect]:
        """Collect, commit and record as far as that needs no client. `Server.stop` cannot come in between."""
        effects = (
            self.collector.collect(effect, time.monotonic()) if isinstance(effect, Collect) else [effect]
        )
        for commit in effects:
            if isinstance(commit, Commit) and self._may_offer_early(commit.checkpoint):
                channels = self._writer.plan.channels
                weights = channels.broadcast(commit.checkpoint)["weights"]
                self.manager.upcoming = Published.of(weights, channels.download)
                loop.call_soon_threadsafe(self.manager.news.ring_all)
        return self._writer.write(effects, time.monotonic)

    def _may_offer_early(self, checkpoint: Checkpoint) -> bool:
        """Whether devices may download these weights while they are committed and evaluated.

        All of them must be about to need them. And a crash may undo the round, whose repetition would show
        them a second sum, so it is not done where sums are private.
        """
        plan = self._writer.plan
        return (
            checkpoint.weights.nbytes >= _EARLY_BYTES
            and checkpoint.round < self._writer.rounds
            and len(self.manager.roster) <= self.collector.schedule.goal
            and not (plan.mechanism or self.collector.hides_updates)
        )

    async def _publish(self) -> None:
        """Offer the newest committed weights for download."""
        checkpoint, channels = self._coordinator.checkpoint, self._writer.plan.channels

        def describe() -> dict[str, Published]:
            vectors, packings = channels.broadcast(checkpoint), {"weights": channels.download}
            return {name: Published.of(v, packings.get(name)) for name, v in vectors.items()} | self._program

        if checkpoint is not self.manager.newest or not self.manager.published:
            self.manager.published, self.manager.newest = await asyncio.to_thread(describe), checkpoint
        self.manager.upcoming = None
        self._monitor.note_cohort(checkpoint.round, checkpoint.cohort)

    def _may_canvass(self, now: float) -> bool:
        """Whether a survey may start. After the server's start, the first waits a while for every client."""
        roster = self.manager.roster
        is_repeated = self.manager.statistics.is_open or self._writer.plan.experiment.evaluation.only
        if not self._has_gathered(now) or (is_repeated and now < self._retried + _RETRY_SECONDS):
            return False
        is_complete = len(roster) >= (self._writer.plan.experiment.data.clients or 0)
        self._complete_by = min(self._complete_by, now + _GATHERING_SECONDS * (not is_complete))
        return now >= self._complete_by

    def _has_gathered(self, now: float) -> bool:
        """Whether the first round may start. Without this wait, the first few clients would race ahead."""
        schedule, roster = self.collector.schedule, self.manager.roster
        if self.collector.is_cohort_present(roster):
            self._gathered_by = -math.inf
        elif len(roster.training()) >= schedule.quorum:
            patience = schedule.deadline if schedule.deadline < math.inf else _GATHERING_SECONDS
            self._gathered_by = min(self._gathered_by, now + patience)
        return now >= self._gathered_by
