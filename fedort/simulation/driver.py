"""The simulator's loop around the coordinator."""

from collections.abc import Mapping
from dataclasses import replace

from fedort.coordinator.effects import Assign, Commit, Effect
from fedort.data.partition.population import Population
from fedort.rounds.messages import Broadcast, Checkpoint, Task
from fedort.run.host import Host
from fedort.simulation.blocks import Backend, ClientDiverged, Cohort, into_blocks
from fedort.simulation.clock import Clock
from fedort.simulation.fleet import Fleet
from fedort.store.run import read_checkpoint


class Rounds:
    def __init__(self, host: Host, backend: Backend, population: Population, fleet: Fleet) -> None:
        self._host = host
        self._coordinator = host.coordinator
        self._backend = backend
        self._fleet = fleet
        self._population = population
        self._clock = Clock(host, population, fleet)
        # By round: the latest, and those that clients under way started from.
        self._broadcasts: dict[int, Broadcast] = {}

    def run(self) -> None:
        self._carry_out(self._host.recover(self._clock.now))
        while not self._coordinator.finished:
            self._host.note_work()
            self._publish()
            if empty_round := self._clock.play_round():
                self._carry_out(empty_round)
            else:
                self._perform(self._coordinator.owed, presum=self._host.aggregator.strategy.reducer is None)

    def _publish(self) -> None:
        latest, known = self._coordinator.checkpoint, self._broadcasts
        self._broadcasts = {}
        for number in {latest.round, *(flight.round - 1 for flight in latest.timeline.flights)}:
            if number not in known:
                checkpoint = latest if number == latest.round else read_checkpoint(self._host.folder, number)
                known[number] = self._as_downloaded(checkpoint)
            self._broadcasts[number] = known[number]

    def _as_downloaded(self, checkpoint: Checkpoint) -> Broadcast:
        given, packing = self._host.aggregator.broadcast(checkpoint), self._host.aggregator.download
        return (
            given
            if packing.is_exact
            else {**given, "weights": packing.decode(packing.encode(given["weights"]))}
        )

    def _cohort(self, tasks: Mapping[str, Task]) -> Cohort | None:
        if not self._host.experiment.privacy.secure_aggregation:
            return None
        weights = (task.counts(self._population.size_of(client))["weight"] for client, task in tasks.items())
        return Cohort(len(tasks), sum(weights))

    def _perform(self, tasks: Mapping[str, Task], presum: bool) -> None:
        coordinator, effects = self._coordinator, []
        blocks = into_blocks(
            tasks, presum, coordinator.checkpoint, self._fleet.is_faulty, self._cohort(tasks)
        )
        try:
            for update, block in zip(self._backend.run(blocks, self._broadcasts), blocks, strict=True):
                effects += coordinator.receive(block.task, update)
        except ClientDiverged as error:
            raise coordinator.divergence(f"on client {error.client}", error.cause) from None
        self._carry_out(effects)

    def _carry_out(self, effects: list[Effect]) -> None:
        stamped = [replace(e, checkpoint=self._stamp(e)) if isinstance(e, Commit) else e for e in effects]
        for order in self._host.carry_out(stamped, lambda: self._clock.now):
            assert isinstance(order, Assign)  # to evaluate, which takes no simulated time
            self._publish()
            self._perform(dict.fromkeys(order.clients, order.task), presum=False)

    def _stamp(self, commit: Commit) -> Checkpoint:
        """Add what only a simulation knows: the virtual clock, and which states its clients now have."""
        checkpoint, last = commit.checkpoint, self._coordinator.checkpoint
        counted = {client: checkpoint.round for client, task in commit.tasks.items() if task.keeps_state}
        timeline, metrics = self._clock.timeline, checkpoint.metrics
        if self._host.experiment.fleet.models_time:
            began = last.timeline.now
            metrics = metrics | {"simulated_seconds": timeline.now - began, "simulated_time": timeline.now}
        return replace(checkpoint, metrics=metrics, timeline=timeline, counted=last.counted | counted)
