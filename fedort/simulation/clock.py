"""The virtual clock. It settles who reports when, so that only the updates that count are computed."""

import heapq
import math
from collections.abc import Sequence

from fedort.coordinator.effects import Assign, Collect, Retry, Revoke
from fedort.coordinator.events import Arrived, Dropped, Event, Invite, Tick
from fedort.core.errors import InputError
from fedort.privacy.calibration import limits_of
from fedort.rounds.messages import Flight, Timeline
from fedort.run.writer import Writer
from fedort.simulation.clients import SimulatedClients
from fedort.simulation.fleet import Fleet
from fedort.simulation.secure import make_collector

# A round that has used up this many tasks is taken to be hopeless.
_SPARE_TASKS, _TASKS_PER_SEAT = 2000, 30


class Clock:
    """A discrete-event simulation of the clients' arrivals and drop-outs, played against the coordinator."""

    def __init__(self, writer: Writer, clients: SimulatedClients) -> None:
        plan, last = writer.plan, writer.coordinator.checkpoint
        self.now = last.timeline.now
        self._launched = last.timeline.launched
        self._queue = [
            (flight, plan.task(last, "train", flight.round)) for flight in sorted(last.timeline.flights)
        ]
        self._coordinator, self._course = writer.coordinator, plan.course
        self._fleet, self._clients = clients.fleet, clients.population.clients
        collector = make_collector(plan.task(last, "train", 1), plan.channels.upload)
        self._nbytes = plan.channels.download_bytes, collector.upload_bytes
        self._limits = limits_of(plan.experiment.privacy)
        self._closed: Collect | None = None
        self._online: _OnlineClients | None = None

    @property
    def timeline(self) -> Timeline:
        """The clock's state, for the checkpoint."""
        return Timeline(self.now, self._launched, tuple(sorted(flight for flight, _ in self._queue)))

    def cancel_all(self) -> Timeline:
        """Drop the tasks under way, and return the timeline without them."""
        self._queue = []
        return self.timeline

    def play_round(self) -> Collect:
        """Advance the clock until the round closes, and return the updates that must be computed."""
        coordinator, last_event = self._coordinator, self.now
        self._schedule = schedule = self._course.schedule(coordinator.checkpoint.round + 1)
        self._closed = self._online = None
        self._attempt, self._least_to_invite = 0, schedule.least_to_start
        limit = self._launched + _SPARE_TASKS + coordinator.open_seats + _TASKS_PER_SEAT * schedule.goal
        while not self._closed:
            self._fill_seats()
            if self._closed:
                break
            landing = self._queue[0][0].ends if self._queue else math.inf
            self.now = min(
                landing, coordinator.deadline, self._online.next_change if self._online else math.inf
            )
            if self._queue and landing == self.now:
                self._land()
                last_event = self.now
            elif coordinator.deadline == self.now < math.inf:
                self._send(Tick(self.now))
                last_event, self._online = self.now, None

            if self._launched > limit and self._attempt:
                raise self._hopeless(
                    f"missed its quorum of {schedule.quorum} {self._attempt} times", "round.deadline"
                )
            if self._launched > limit:
                raise self._hopeless(
                    f"keeps losing clients short of its quorum of {schedule.quorum}", "fleet.speed"
                )
            if (
                not self._closed
                and not self._queue
                and coordinator.deadline == math.inf
                and self.now - last_event > self._fleet.period
            ):
                has_limits = self._course.experiment(1).privacy.has_limits
                raise self._hopeless(
                    f"never has its quorum of {schedule.quorum} {'eligible ' * has_limits}clients online",
                    "privacy.max_participations or " * has_limits + "fleet.availability",
                )
        return self._closed

    def _fill_seats(self) -> None:
        coordinator, online = self._coordinator, self._online
        if not coordinator.open_seats:
            self._online = None
        elif online is None:
            self._send(Invite(self._clients, self.now, self._is_online))
            if coordinator.open_seats:
                eligible = [c for c in self._clients if self._limits.admit(c, coordinator.checkpoint)]
                self._online = _OnlineClients(self._fleet, eligible, self.now)
        elif len(candidates := online.advance(self.now)) >= self._least_to_invite:
            self._send(Invite(sorted(candidates), self.now, self._is_online))
            candidates.clear()  # each is now seated or busy, unless the seats are full
            if not coordinator.open_seats:
                self._online = None

    def _land(self) -> None:
        """End the task that is due first, as an arrival or a loss."""
        flight, task = heapq.heappop(self._queue)
        if not flight.lost:
            return self._send(Arrived(task, flight.client))
        if self._online:
            self._online.candidates.add(flight.client)
        return self._send(Dropped(task, flight.client, "lost"))

    def _is_online(self, client: str) -> bool:
        return self._fleet.is_online(client, self.now)

    def _send(self, event: Event) -> None:
        for effect in self._coordinator.handle(event):
            if isinstance(effect, Assign):
                self._least_to_invite = 1
                for client in effect.clients:
                    self._launched += 1
                    ends, lost = self._fleet.outcome(
                        client, effect.task, self._nbytes, self.now, self._launched
                    )
                    flight = Flight(ends, self._launched, client, effect.task.round, lost)
                    heapq.heappush(self._queue, (flight, effect.task))
            elif isinstance(effect, Collect):
                self._closed = effect
            elif isinstance(effect, Retry):
                self._attempt, self._least_to_invite = effect.attempt, self._schedule.least_to_start
            elif isinstance(effect, Revoke):
                revoked = set(effect.clients)
                self._queue = sorted(entry for entry in self._queue if entry[0].client not in revoked)

    def _hopeless(self, cause: str, key: str) -> InputError:
        number = self._coordinator.checkpoint.round + 1
        return InputError(f"round {number} {cause}; raise {key}, or lower round.min_clients")


class _OnlineClients:
    """Tracks who comes online while seats stay open, so that nobody else need be looked at again."""

    def __init__(self, fleet: Fleet, clients: Sequence[str], now: float) -> None:
        self._fleet = fleet
        self._changes = sorted((fleet.next_change(client, now), client) for client in clients)
        self.candidates = {client for client in clients if fleet.is_online(client, now)}

    @property
    def next_change(self) -> float:
        return self._changes[0][0] if self._changes else math.inf

    def advance(self, now: float) -> set[str]:
        while self.next_change <= now:
            client = self._changes[0][1]
            heapq.heapreplace(self._changes, (self._fleet.next_change(client, now), client))
            (self.candidates.add if self._fleet.is_online(client, now) else self.candidates.discard)(client)
        return self.candidates
