"""`simulate`, which runs an experiment with simulated clients."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedort.algorithms.algorithm import Algorithm
from fedort.config.experiment import Experiment, ExperimentLike, PathLike
from fedort.coordinator.coordinator import RoundState
from fedort.core.arguments import checked
from fedort.core.errors import InputError, listing, suggestion
from fedort.core.extras import require
from fedort.core.processes import cores
from fedort.data.examples import Examples
from fedort.data.partition.population import MakeData, Population, class_target, label_counts
from fedort.data.partition.training_data import TrainingData
from fedort.data.schema.labels import misspelt
from fedort.data.schema.private_statistics import noisy_sums
from fedort.data.schema.problems import toml
from fedort.data.sources import Source
from fedort.engine.compute import Compute
from fedort.preparation.given import Model
from fedort.privacy.noise import SeededNoise
from fedort.run.callbacks import Callback, OnRound
from fedort.run.driver import Driver
from fedort.run.given import join, join_data
from fedort.run.plan import Hooks, make_plan
from fedort.run.writer import Writer
from fedort.simulation.baselines import check_baselines, train_baselines
from fedort.simulation.blocks import Backend
from fedort.simulation.clients import SimulatedClients, load_clients, restore_clients
from fedort.simulation.pool.pool import Pool
from fedort.simulation.pool.worker_processes import WorkerProcesses
from fedort.simulation.secure import amend_task, check_settings, pool_moments
from fedort.simulation.simulator import Simulator
from fedort.store.bundle import Bundle
from fedort.store.journal import open_journal
from fedort.store.run import Run
from fedort.strategies import Strategy

log = logging.getLogger(__name__)

BACKENDS = ("processes", "ray")
_WORKERS_ON_A_GPU = 4  # by default, since each holds a context and a model in its memory
NO_DATA = "data.train is required to simulate: a file, a folder of files, a function or a built-in name"
DRIVER = Driver(
    "simulate",
    check_settings,
    amend_task,
    noise=SeededNoise,
    versions=lambda compute: {"engine": compute.engine, "device": compute.device},
    restore=restore_clients,
)


@checked
def simulate(
    experiment: ExperimentLike,
    output: PathLike,
    *,
    workers: int | None = None,
    backend: Literal["processes", "ray"] = "processes",
    address: str | None = None,
    engine: str = "auto",
    device: str = "cpu",
    model: Model | None = None,
    example_input: Any = None,
    data: MakeData | Source | None = None,
    test: Source | None = None,
    strategy: Strategy | Algorithm | None = None,
    callbacks: Iterable[Callback] = (),
    on_round: OnRound | None = None,
    eager: bool = False,
    lockstep: bool = True,
    baselines: bool = False,
) -> Run:
    """Run an experiment into the folder `output`, or resume it there.

    `workers` defaults to one for each core. Neither it nor the `backend` changes the result. `address` names
    a Ray cluster. `on_round` is called with each round's metrics, once they are written. `engine` and
    `device` say what the workers train with. With `eager` there are none: the algorithm's Python runs in this
    process on NumPy's arrays, for `print` and debuggers. A large cohort of small clients trains in
    `lockstep` where it can, which is quicker, and rounds differently from a device. With `baselines`, the
    model is then also trained on all the data pooled, and at each site alone.

    `model`, `data`, `test` and `strategy` stand in for `model.path`, `data.train`, `data.test` and
    `strategy.name`. The model is an ONNX model, or a PyTorch module with an `example_input`, which gets the
    trained weights. `data` is a list or dict of the clients' data, one data set to split, or a function from
    a client's number to its data.
    """
    settings, given, examples = join(experiment, model, example_input, test, "simulate")
    settings, train = join_data(settings, data, "simulate")
    if settings.data.train is None and train is None:
        raise InputError(NO_DATA)
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    if backend not in BACKENDS:
        raise InputError(f"unknown backend {backend!r}; {suggestion(backend, BACKENDS)}")
    if address and backend != "ray":
        raise InputError("an address names a Ray cluster, so it needs --backend ray")
    if eager and backend == "ray":
        raise InputError("--eager runs every client in this process, so it does not go with --backend ray")
    if backend == "ray":
        require("ray", "ray", "--backend ray")
    compute = Compute(engine, device).resolved()
    hooks = Hooks(strategy, tuple(callbacks), on_round, compute, eager, model=given, test=examples)

    # The data is read while the model is prepared, and the workers start while the data is partitioned.
    training = TrainingData(settings.data, train)
    training.read_ahead()
    size = workers or (cores() if hooks.compute.gpu is None else min(cores(), _WORKERS_ON_A_GPU))
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(Path(output)))
        working = stack.enter_context(ExitStack())
        processes = working.enter_context(closing(WorkerProcesses()))

        def load(resolved: Experiment, bundle: Bundle, test: Examples | None) -> SimulatedClients:
            if backend == "processes" and not eager and journal.recorded < settings.rounds:
                processes.start(min(size, settings.round.clients or settings.data.clients or 1))
            return load_clients(resolved, bundle, test, training, journal)

        plan, clients = make_plan(settings, journal, DRIVER, hooks, load, training)
        if baselines:
            check_baselines(plan, clients.population)
        writer = Writer(plan, journal)
        finish_data(writer, clients.population)
        if writer.coordinator.state is not RoundState.FINISHED or journal.recorded < journal.committed:
            if backend == "ray":
                from fedort.simulation.cluster import Cluster

                cluster = Cluster(address, workers, writer, clients.population)
                opened: Backend = working.enter_context(closing(cluster))
            elif eager:
                from fedort.simulation.eager import EagerBackend

                opened = EagerBackend(writer, clients.population)
            else:
                processes.start(min(size, plan.course.schedule(1).goal))
                opened = Pool(processes, writer, clients.population)
            with writer.noting_divergence():
                Simulator(writer, opened, clients, lockstep and not eager).run()
        if baselines:
            working.close()
            journal.write_baselines(train_baselines(plan, clients.population, writer.coordinator.checkpoint))
    given.take_result(run := Run(output))
    return run


def finish_data(writer: Writer, population: Population) -> None:
    """Standardize and preprocess the clients' data, and store their label counts for reports."""
    plan, experiment = writer.plan, writer.plan.experiment

    def trains(client: str) -> bool:
        return not experiment.evaluation.is_unseen(client, experiment.seed)

    if plan.moments:
        noise, clients = SeededNoise(experiment.seed), list(filter(trains, population.measured()))
        terms = population.schema, population.signature, plan.moments, noise
        writer.standardize_privately(
            reduce(add, (noisy_sums(population.data_of(c), *terms, c) for c in clients)), len(clients)
        )
    elif writer.schema.awaits_statistics:
        sites = population.statistics(trains)
        writer.standardize(pool_moments(sites, experiment), len(sites))
    population.finish(writer.schema)
    if not writer.journal.committed and not plan.mechanism:
        counts = label_counts(population, plan.bundle.signature, experiment.data.holdout, experiment.seed)
        writer.journal.write_label_counts(counts)
    target, held = class_target(plan.bundle.signature), population.classes_held() if plan.test else None
    if plan.test and target and held and target.name in plan.test.arrays:
        tested = set(np.unique(plan.test.arrays[target.name].round()).tolist()) - {target.ignored}
        if unlearned := [
            (writer.schema.classes or range(2**31))[int(label)] for label in sorted(tested - held)
        ]:
            twins = misspelt(writer.schema.classes or ())
            log.warning(
                "data.test has labels that no training example has, so they cannot be learned: %s%s",
                listing(unlearned, 16),
                f". To merge them with others, set data.relabel = {toml(twins)}" * bool(twins),
            )
