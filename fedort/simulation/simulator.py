"""The simulator's loop around the coordinator."""

from collections.abc import Mapping

from msgspec.structs import replace

from fedort.coordinator.coordinator import RoundState
from fedort.coordinator.effects import Assign, Effect
from fedort.coordinator.events import Canvass, Collected, Received
from fedort.rounds.messages import Broadcast, Checkpoint, Task
from fedort.run.writer import Writer
from fedort.simulation.blocks import LEAST_FOR_LOCKSTEP, Backend, into_blocks
from fedort.simulation.clients import SimulatedClients
from fedort.simulation.clock import Clock
from fedort.simulation.lockstep import suits
from fedort.simulation.secure import make_collector
from fedort.store.run import read_checkpoint


class Simulator:
    """Plays each round on the virtual clock, and then has a backend compute the updates that count."""

    def __init__(self, writer: Writer, backend: Backend, clients: SimulatedClients, lockstep: bool) -> None:
        self._writer, self._coordinator, self._channels = writer, writer.coordinator, writer.plan.channels
        self._backend, self._clients = backend, clients
        self._clock = Clock(writer, clients)
        task = writer.plan.task(writer.coordinator.checkpoint, "train", 1)
        self._collector = make_collector(task, self._channels.upload)
        plan = writer.plan
        self._lockstep = (
            lockstep
            and plan.course.schedule(1).goal >= LEAST_FOR_LOCKSTEP
            and suits(plan.bundle, plan.channels.program, plan.hooks.compute, task, clients.population)
        )
        # By round: the latest, and those that clients under way started from.
        self._broadcasts: dict[int, Broadcast] = {}

    def run(self) -> None:
        """Drive the coordinator until the run is complete."""
        strategy = self._channels.strategy  # some of whose parts need each client's update
        self._finish(self._writer.recover(self._clock.now))
        while self._coordinator.state is not RoundState.FINISHED:
            if self._coordinator.state is RoundState.CANVASSING:
                self._finish(
                    self._coordinator.handle(Canvass(self._clients.population.clients, self._clock.now))
                )
                continue
            if self._writer.is_detour_due:
                skip = replace(self._writer.detour(), timeline=self._clock.cancel_all())
                *_, commit = self._coordinator.handle(skip)
                self._finish([commit])
                continue
            self._writer.start_stopwatch()
            self._compute(
                self._clock.play_round().owed, presum=not (strategy.reducer or strategy.cohort_rule)
            )
            self._finish(self._coordinator.handle(Collected(self._clock.timeline)))

    def _finish(self, effects: list[Effect]) -> None:
        """Commit and record a round. Clients may evaluate in between, which takes no simulated time."""
        for effect in self._writer.write(effects, lambda: self._clock.now):
            assert isinstance(effect, Assign)
            self._finish(self._compute(dict.fromkeys(effect.clients, effect.task), presum=False))

    def _compute(self, tasks: Mapping[str, Task], presum: bool) -> list[Effect]:
        """Have the backend do these tasks, and pass the results to the coordinator."""
        self._publish()
        last, effects = self._coordinator.checkpoint, []
        totals = self._collector.totals(tasks, self._clients.population.size_of)
        blocks = into_blocks(tasks, presum, last, self._clients.fleet.is_faulty, totals, self._lockstep)
        if (course := self._writer.plan.course).changes:
            keep = 1 + last.round - min(course.sources(last.round), default=last.round)
            blocks = [replace(b, keep=keep, has_gone_back=course.has_gone_back(last.round)) for b in blocks]
        for update, block in zip(self._backend.run(blocks, self._broadcasts), blocks, strict=True):
            effects += self._coordinator.handle(Received(block.task, update))
        return effects

    def _publish(self) -> None:
        """Keep the broadcasts that some task starts from, and forget the others."""
        latest, known, folder = self._coordinator.checkpoint, self._broadcasts, self._writer.journal.folder
        self._broadcasts = {}
        for number in {latest.round, *(flight.round - 1 for flight in latest.timeline.flights)}:
            if number not in known:
                checkpoint = latest if number == latest.round else read_checkpoint(folder, number)
                known[number] = self._as_downloaded(checkpoint)
            self._broadcasts[number] = known[number]

    def _as_downloaded(self, checkpoint: Checkpoint) -> Broadcast:
        given, packing = self._channels.broadcast(checkpoint), self._channels.download
        if packing.is_exact:
            return given
        return {**given, "weights": packing.decode("weights", packing.encode("weights", given["weights"]))}
