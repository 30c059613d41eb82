"""Run an experiment with simulated clients, which are shared among workers."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from fedort.config.experiment import Experiment, PathLike, as_experiment
from fedort.core.arguments import checked
from fedort.core.errors import InputError, suggestion
from fedort.core.extras import require
from fedort.core.processes import cores
from fedort.data.partition.population import MakeData, Population, ReadAhead, label_counts, load_population
from fedort.data.partition.schemes import held_out_count
from fedort.engine.compute import Compute
from fedort.run.callbacks import Callback
from fedort.run.host import Hooks, Host, open_host
from fedort.run.recorder import OnRound
from fedort.simulation.blocks import Backend
from fedort.simulation.driver import Rounds
from fedort.simulation.faults import check_fault
from fedort.simulation.fleet import Fleet
from fedort.simulation.pool.pool import Pool
from fedort.simulation.pool.worker_processes import WorkerProcesses
from fedort.store.run import Run
from fedort.strategies import Strategy

BACKENDS = ("processes", "ray")
_WORKERS_ON_A_GPU = 4  # by default, since each holds a CUDA context in its memory
NO_DATA = "data.train is required to simulate: a file, a folder of files, a function or a built-in name"


@checked
def simulate(
    experiment: Experiment | PathLike,
    output: PathLike,
    *,
    workers: int | None = None,
    backend: Literal["processes", "ray"] = "processes",
    address: str | None = None,
    engine: str = "auto",
    device: str = "cpu",
    data: MakeData | None = None,
    strategy: Strategy | None = None,
    callbacks: Iterable[Callback] = (),
    on_round: OnRound | None = None,
) -> Run:
    """Run an experiment into the folder `output`, or resume it there.

    `workers` defaults to one for each core. Neither it nor the `backend` changes the result. `address` names
    a Ray cluster. `data`, a function from a client's number to its data, stands in for `data.train`, and
    `strategy` for `strategy.name`. `on_round` is called with each round's metrics, once they are written.
    `engine` and `device` say what the workers train with.
    """
    settings = as_experiment(experiment)
    if settings.data.train is None and data is None:
        raise InputError(NO_DATA)
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    if backend not in BACKENDS:
        raise InputError(f"unknown backend {backend!r}; {suggestion(backend, BACKENDS)}")
    if address and backend != "ray":
        raise InputError("an address names a Ray cluster, so it needs --backend ray")
    if backend == "ray":
        require("ray", "ray", "--backend ray")
    hooks = Hooks(strategy, tuple(callbacks), on_round, Compute(engine, device).resolved())

    # The data is read while the model is prepared, and the workers start while the data is dealt.
    ahead = None if data else ReadAhead(settings.data)
    with ExitStack() as stack:
        host = stack.enter_context(open_host(settings, Path(output), "simulate", hooks))
        crew = stack.enter_context(closing(WorkerProcesses()))
        size = workers or (cores() if hooks.compute.gpu is None else min(cores(), _WORKERS_ON_A_GPU))
        if backend == "processes" and host.journal.recorded < settings.rounds:
            crew.hire(min(size, settings.round.clients or settings.data.clients or 1))
        population, fleet = set_up(host, data, ahead)
        if not host.coordinator.finished or host.journal.recorded < host.journal.committed:
            if backend == "ray":
                from fedort.simulation.cluster import Cluster

                opened: Backend = stack.enter_context(closing(Cluster(address, workers, host, population)))
            else:
                crew.hire(min(size, host.coordinator.schedule.goal))
                opened = Pool(crew, host, population)
            Rounds(host, opened, population, fleet).run()
    return Run(output)


def set_up(host: Host, data: MakeData | None, ahead: ReadAhead | None = None) -> tuple[Population, Fleet]:
    """Make the clients and start the run. Whatever can be refused before training is refused here."""
    settings, signature = host.experiment, host.bundle.signature
    check_fault(settings.fleet.faulty, signature)
    population = load_population(settings.data, signature, settings.seed, data, host.test_examples, ahead)
    if host.bundle.index.smallest_batch > 1:
        for client in population.clients if data is None else ():  # a function's are made only when needed
            size = population.size_of(client)
            size -= held_out_count(size, settings.data.holdout)
            host.bundle.check_batch(size, f"{client}: the number of training examples")
    fleet = Fleet(settings.fleet, population, settings.seed)
    digests = {"data.train": population.digest, "fleet.trace": fleet.digest}
    host.start(len(population.clients), digests, population.schema)
    if host.schema.awaits_statistics:
        host.standardize(population.statistics())
    population.finish(host.schema)
    if not host.journal.committed and not settings.privacy.clip:
        host.journal.write_label_counts(label_counts(population, signature))
    return population, fleet
