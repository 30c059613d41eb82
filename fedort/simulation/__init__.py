"""Run an experiment with simulated clients, which are shared among workers."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Literal

from fedort.core.errors import InputError, suggestion
from fedort.core.experiment import Experiment, PathLike, as_experiment
from fedort.core.extras import require
from fedort.data.population import MakeData, Population, label_counts, load_population
from fedort.engine.compute import Compute
from fedort.host import Hooks, Host, checked_strategy, open_host
from fedort.host.callbacks import Callback
from fedort.host.recorder import OnRound, check_stopping
from fedort.simulation.blocks import Backend
from fedort.simulation.faults import check_fault
from fedort.simulation.fleet import Fleet
from fedort.simulation.pool import Pool
from fedort.simulation.rounds import Rounds
from fedort.store.run import Run
from fedort.strategies import Strategy

BACKENDS = ("processes", "ray")
_WORKERS_ON_A_GPU = 4  # by default, since each holds a CUDA context in its memory
_NO_DATA = "data.train is required to simulate: a file, a folder of files, a function or a built-in name"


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
        raise InputError(_NO_DATA)
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    if backend not in BACKENDS:
        raise InputError(f"unknown backend {backend!r}; {suggestion(backend, BACKENDS)}")
    if address and backend != "ray":
        raise InputError("an address names a Ray cluster, so it needs --backend ray")
    if backend == "ray":
        require("ray", "ray", "--backend ray")
    hooks = Hooks(strategy, tuple(callbacks), on_round, Compute(engine, device).resolved())

    with open_host(settings, Path(output), "simulate", hooks) as host:
        population, fleet = set_up(host, data)
        if not host.coordinator.finished or host.journal.recorded < host.journal.committed:
            with closing(_open_backend(backend, address, workers, host, population)) as opened:
                Rounds(host, opened, population, fleet).run()
    return Run(output)


def set_up(host: Host, data: MakeData | None) -> tuple[Population, Fleet]:
    """Make the clients and start the run. Whatever can be refused before training is refused here."""
    settings, signature = host.experiment, host.bundle.signature
    check_fault(settings.fleet.faulty, signature)
    population = load_population(settings.data, signature, settings.seed, data, host.test_examples)
    fleet = Fleet(settings.fleet, population, settings.seed)
    digests = {"data.train": population.digest, "fleet.trace": fleet.digest}
    host.start(len(population.clients), digests, population.schema)
    if host.schema.awaits_statistics:
        host.standardize(population.statistics())
    population.finish(host.schema)
    if not host.journal.committed and not settings.privacy.clip:
        host.journal.write_label_counts(label_counts(population, signature))
    return population, fleet


def check(experiment: Experiment) -> None:
    """Refuse settings that cannot be simulated, as far as that shows without the model and the data."""
    if experiment.data.train is None:
        raise InputError(_NO_DATA)
    checked_strategy(experiment)
    check_stopping(experiment)


def _open_backend(
    name: str, address: str | None, workers: int | None, host: Host, population: Population
) -> Backend:
    if name == "ray":
        from fedort.simulation.cluster import Cluster

        return Cluster(address, workers, host, population)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if host.compute.gpu is not None:
        cores = min(cores, _WORKERS_ON_A_GPU)
    return Pool(min(workers or cores, host.coordinator.schedule.goal), host, population)
