"""Joins an experiment with the model and the data that a program passes beside it."""

import os
from typing import Any

from fedort.config.experiment import PASSED, Experiment, ExperimentLike, as_experiment
from fedort.core.arguments import refusal
from fedort.data.examples import Examples
from fedort.data.given import GivenData, read_given, read_training
from fedort.data.partition.population import MakeData
from fedort.data.sources import Source
from fedort.preparation.given import GivenModel, Model, given_model


def join(
    experiment: ExperimentLike, model: Model | None, example_input: Any, test: Source | None, place: str
) -> tuple[Experiment, GivenModel, Examples | None]:
    """The settings, the model and the test examples that the arguments of the function `place` give."""
    given = given_model(model, example_input, place)
    settings = as_experiment(experiment, given.overrides)
    if test is None:
        return settings, given, None
    if isinstance(test, str | os.PathLike):
        return settings.override({"data.test": test}), given, None
    if not hasattr(test, "__len__"):
        raise refusal(place, "test", Source | None, test)
    return settings.override({"data.test": PASSED}), given, read_given(test, "test", settings.data)


def join_data(
    settings: Experiment, data: MakeData | Source | None, place: str
) -> tuple[Experiment, MakeData | GivenData | None]:
    """The settings and the training data that the argument `data` of the function `place` gives."""
    if isinstance(data, str | os.PathLike):
        return settings.override({"data.train": data}), None
    if data is None or (callable(data) and not hasattr(data, "__getitem__")):
        return settings, data
    if not hasattr(data, "__len__"):
        raise refusal(place, "data", MakeData | Source | None, data)
    return settings.override({"data.train": PASSED}), read_training(data, settings.data)
