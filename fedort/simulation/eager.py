"""The backend for debugging: it trains every client in this process, calling the algorithm's own Python."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from fedort.algorithms import release1
from fedort.data.partition.population import Population
from fedort.engine.eager import EagerModule
from fedort.engine.model_values import ModelValues
from fedort.preparation.parts import prepare_part
from fedort.rounds.messages import Broadcast, Update
from fedort.run.algorithm import trace_algorithm
from fedort.run.writer import Writer
from fedort.simulation.blocks import Block
from fedort.simulation.worker import Worker
from fedort.store.client_states import ClientStates
from fedort.store.run import CLIENTS


class EagerBackend:
    """Computes blocks one after another, with a worker whose learner is an `EagerModule`."""

    def __init__(self, writer: Writer, population: Population) -> None:
        plan, channels = writer.plan, writer.plan.channels
        bundle, strategy, local = plan.bundle, channels.strategy, plan.experiment.local.relative()
        algorithm = strategy.algorithm or release1.algorithm_for(strategy.local_rule, local)
        layouts = trace_algorithm(
            algorithm, strategy.server_rule, local, bundle, channels.split, True
        ).layouts
        values = ModelValues(bundle, list, channels.program.parts)
        module = EagerModule(algorithm, local, layouts, values, partial(prepare_part, bundle))
        self._worker = Worker(
            bundle, plan.hooks.compute, plan.experiment.fleet.faulty, channels.encoded_program
        )
        self._worker.participant.load_learner = lambda program: module
        self._population, self._states = population, ClientStates(writer.journal.folder / CLIENTS)

    def run(self, blocks: Sequence[Block], broadcasts: Mapping[int, Broadcast]) -> Iterator[Update]:
        for block in blocks:
            datasets = (
                self._population.data_for(c, block.task)
                if block.task.scope == "test"
                else self._population.data_of(c)
                for c in block.clients
            )
            yield self._worker.perform(block, broadcasts[block.task.version], datasets, self._states)
