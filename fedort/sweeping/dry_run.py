"""A sweep's dry run, which finds the points that cannot run before hours go into the others."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fedort.config.experiment import Experiment
from fedort.coordinator.coordinator import RoundState
from fedort.core.errors import InputError
from fedort.core.files import scratch_folder
from fedort.data.partition.population import MakeData
from fedort.data.partition.training_data import TrainingData
from fedort.engine.compute import Compute
from fedort.run.judging import check_stopping
from fedort.run.plan import Hooks, checked_strategy, make_plan
from fedort.run.writer import Writer
from fedort.simulation.clients import load_clients
from fedort.simulation.clock import Clock
from fedort.simulation.simulate import DRIVER, NO_DATA, finish_data
from fedort.store.journal import open_journal
from fedort.sweeping.grid import Point, blaming


def dry_run(points: Sequence[Point], options: Mapping[str, Any]) -> None:
    """Set up each point's first run in a scratch folder, with its model and data, and train nothing."""
    compute = Compute(**{key: options[key] for key in ("engine", "device") if key in options}).resolved()
    hooks = Hooks(options.get("strategy"), tuple(options.get("callbacks", ())), compute=compute)
    if not (hooks.strategy or hooks.callbacks or options.get("data")):  # the quick checks know only settings
        for point in points:
            with blaming(point.values):
                _check(point.experiments[0])
    if len(points) < 2:
        return  # a single point's own run fails just as quickly
    for point in points:
        with blaming(point.values):
            _set_up(point.experiments[0], hooks, options.get("data"))


def _check(settings: Experiment) -> None:
    """Make the checks that need neither the model nor the data."""
    if settings.data.train is None:
        raise InputError(NO_DATA)
    checked_strategy(settings, DRIVER)
    check_stopping(settings)


def _set_up(settings: Experiment, hooks: Hooks, data: MakeData | None) -> None:
    with (
        scratch_folder("fedort-sweep-") as scratch,
        open_journal(scratch) as journal,
    ):
        training = TrainingData(settings.data, data)
        plan, clients = make_plan(
            settings, journal, DRIVER, hooks, partial(load_clients, data=training), training
        )
        writer = Writer(plan, journal)
        finish_data(writer, clients.population)
        if writer.coordinator.state is RoundState.TRAINING:
            Clock(writer, clients).play_round()
