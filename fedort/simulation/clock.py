"""The virtual clock. It settles who reports when, so that only the updates that count are computed."""

import heapq
import math
from collections.abc import Sequence

from fedort.coordinator.effects import Assign, Commit, Effect, Revoke
from fedort.core.errors import InputError
from fedort.data.partition.population import Population
from fedort.rounds.messages import Flight, Timeline
from fedort.run.host import Host
from fedort.simulation.fleet import Fleet
from fedort.strategies.stages import Stages

# A round that has used up this many tasks is taken to be hopeless.
_SPARE_TASKS, _TASKS_PER_SEAT = 2000, 30


class Clock:
    def __init__(self, host: Host, population: Population, fleet: Fleet) -> None:
        coordinator, timeline = host.coordinator, host.coordinator.checkpoint.timeline
        self.now = timeline.now
        self._launched = timeline.launched
        self._queue = [
            (flight, coordinator.task("train", flight.round)) for flight in sorted(timeline.flights)
        ]
        self._coordinator = coordinator
        self._fleet = fleet
        self._clients = population.clients
        stages = Stages(coordinator.task("train", 1), host.aggregator.split)
        self._nbytes = host.aggregator.download_bytes, stages.nbytes
        self._commits: list[Effect] = []
        self._vigil: _Vigil | None = None

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.now, self._launched, tuple(sorted(flight for flight, _ in self._queue)))

    def play_round(self) -> list[Effect]:
        """Run on until the round closes. If no update is then owed, this returns its Commit."""
        self._commits = []
        coordinator, last_event, self._vigil = self._coordinator, self.now, None
        schedule = coordinator.schedule
        limit = self._launched + _SPARE_TASKS + coordinator.open_seats + _TASKS_PER_SEAT * schedule.goal
        while coordinator.is_training:
            self._fill_seats()
            if self._commits:
                break
            landing = self._queue[0][0].ends if self._queue else math.inf
            self.now = min(
                landing, coordinator.deadline, self._vigil.next_change if self._vigil else math.inf
            )
            if self._queue and landing == self.now:
                self._land()
                last_event = self.now
            elif coordinator.deadline == self.now < math.inf:
                self._apply(coordinator.tick(self.now))
                last_event, self._vigil = self.now, None

            if self._launched > limit and coordinator.attempt:
                raise self._hopeless(
                    f"missed its quorum of {schedule.quorum} {coordinator.attempt} times", "round.deadline"
                )
            if self._launched > limit:
                raise self._hopeless(
                    f"keeps losing clients short of its quorum of {schedule.quorum}", "fleet.speed"
                )
            if (
                coordinator.is_training
                and not self._queue
                and coordinator.deadline == math.inf
                and self.now - last_event > self._fleet.period
            ):
                raise self._hopeless(
                    f"never has its quorum of {schedule.quorum} clients online", "fleet.availability"
                )
        return self._commits

    def _fill_seats(self) -> None:
        coordinator, vigil = self._coordinator, self._vigil
        if not coordinator.open_seats:
            self._vigil = None
        elif vigil is None:
            self._apply(coordinator.invite(self._clients, self.now, self._is_online))
            if coordinator.open_seats:
                self._vigil = _Vigil(self._fleet, self._clients, self.now)
        elif len(candidates := vigil.advance(self.now)) >= coordinator.least_to_invite:
            self._apply(coordinator.invite(sorted(candidates), self.now, self._is_online))
            candidates.clear()  # each is now seated or busy, unless the seats are full
            if not coordinator.open_seats:
                self._vigil = None

    def _land(self) -> None:
        flight, task = heapq.heappop(self._queue)
        if not flight.lost:
            return self._apply(self._coordinator.arrive(task, flight.client))
        if self._vigil:
            self._vigil.candidates.add(flight.client)
        return self._apply(self._coordinator.release(task, flight.client, "lost"))

    def _is_online(self, client: str) -> bool:
        return self._fleet.is_online(client, self.now)

    def _apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Assign):
                for client in effect.clients:
                    self._launched += 1
                    ends, lost = self._fleet.outcome(
                        client, effect.task, self._nbytes, self.now, self._launched
                    )
                    flight = Flight(ends, self._launched, client, effect.task.round, lost)
                    heapq.heappush(self._queue, (flight, effect.task))
            elif isinstance(effect, Commit):
                self._commits.append(effect)
            elif isinstance(effect, Revoke):
                revoked = set(effect.clients)
                self._queue = sorted(entry for entry in self._queue if entry[0].client not in revoked)

    def _hopeless(self, cause: str, key: str) -> InputError:
        number = self._coordinator.checkpoint.round + 1
        return InputError(f"round {number} {cause}; raise {key}, or lower round.min_clients")


class _Vigil:
    """Once everyone has been asked and seats remain, only those who come online need be looked at again."""

    def __init__(self, fleet: Fleet, clients: Sequence[str], now: float) -> None:
        self._fleet = fleet
        self._changes = sorted((fleet.next_change(client, now), client) for client in clients)
        self.candidates = {client for client in clients if fleet.is_online(client, now)}

    @property
    def next_change(self) -> float:
        return self._changes[0][0]

    def advance(self, now: float) -> set[str]:
        while self.next_change <= now:
            client = self._changes[0][1]
            heapq.heapreplace(self._changes, (self._fleet.next_change(client, now), client))
            (self.candidates.add if self._fleet.is_online(client, now) else self.candidates.discard)(client)
        return self.candidates
