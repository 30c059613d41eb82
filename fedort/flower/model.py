"""An experiment's model as Flower sees it: arrays by name."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedort.config.experiment import Experiment
from fedort.config.settings import BUILTIN_DATA, Schema
from fedort.config.user_code import is_reference
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, shape_text
from fedort.data.augmentation.canvas import check_augment
from fedort.data.examples import Examples
from fedort.data.partition.population import Population
from fedort.data.partition.training_data import TrainingData, sized
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.sizing import needs_data
from fedort.data.schema.statistics import pooled, standardized
from fedort.data.sources import read_test
from fedort.flower.matching import Match, Matcher, Names
from fedort.flower.records import Arrays, to_arrays
from fedort.preparation.prepare import build_bundle
from fedort.rounds.personal import ParameterSplit, personal_names


class FlowerModel:
    """Converts between the model's weights and Flower's arrays.

    It reads the experiment's data only when asked, since a node or a server may have none of it.
    """

    def __init__(self, experiment: Experiment, names: Names | None) -> None:
        self.experiment = experiment
        if needs_data(experiment):
            self.experiment = experiment = sized(
                experiment,
                TrainingData(experiment.data),
                self.test if _is_here(experiment.data.test) else None,
            )
        # A private copy that lasts as long as this object, since another process may replace the cache's.
        scratch = tempfile.mkdtemp(prefix="fedort-")
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.bundle = build_bundle(experiment.model, experiment.seed, Path(scratch, "bundle"))
        check_augment(experiment.data.schema, self.bundle.signature)
        manifest = self.bundle.manifest
        self.split = ParameterSplit(manifest, personal_names(manifest, experiment.strategy.personal))
        self.shared, self.personal = self.split.apart(self.bundle.initial_weights())
        self._matcher = Matcher(self.bundle, self.split, names)

    def initial(self, like: Mapping[str, Any] | None = None) -> Arrays:
        """The untrained shared weights, by the manifest's names or laid out `like` a state_dict."""
        own = self.split.shared.split(self.shared)
        if like is None:
            return own
        match = self._matcher.match(to_arrays(like))
        return match.write(own | match.frozen)

    def read(self, arrays: Arrays) -> tuple[Weights, Match]:
        """The shared weights in these arrays, and the Match that writes weights back in their form."""
        match, manifest = self._matcher.match(arrays), self.split.shared
        return manifest.join(match.read({p.name: p.shape for p in manifest.parameters})), match

    def weights(self, arrays: Arrays) -> Weights:
        """The whole model's weights: those in the arrays, and the untrained personal ones."""
        return self.split.together(self.read(arrays)[0], self.personal)

    def name(self, arrays: Sequence[Array], like: Mapping[str, Any] | None = None) -> Arrays:
        """Name a bare list from Flower's older API, in the order of `like` or else of the manifest."""
        template = self.split.shared.split(self.shared) if like is None else like
        hint = "" if like else ". If they are in the order of a state_dict, pass it as like"
        if len(arrays) != len(template):
            raise InputError(f"expected {len(template)} arrays, and got {len(arrays)}{hint}")
        for at, (name, array) in enumerate(zip(template, arrays, strict=True)):
            if np.shape(array) != (shape := tuple(template[name].shape)):
                raise InputError(
                    f"array {at} is {shape_text(np.shape(array))}, but {name} is {shape_text(shape)}{hint}"
                )
        return dict(zip(template, map(np.asarray, arrays), strict=True))

    @cached_property
    def test(self) -> Examples | None:
        return read_test(self.experiment.data)

    @cached_property
    def population(self) -> Population:
        """The clients that a simulation would have."""
        settings = self.experiment
        if settings.data.train is None:
            raise InputError("the experiment has no data.train; set it, or pass a function as data")
        population = TrainingData(settings.data).population(
            settings.data, self.bundle.signature, settings.seed, self.test
        )
        schema = population.schema
        population.finish(
            standardized(schema, self.bundle.signature, pooled(population.statistics()))
            if schema.awaits_statistics
            else schema
        )
        return population

    @cached_property
    def stated_schema(self) -> Schema:
        """The schema without any client's data, as fedort's server completes it. All nodes agree on it."""
        schema = self.experiment.data.schema
        if schema.awaits_statistics:
            raise InputError(
                "data.standardize needs every client's statistics, which Flower does not gather; "
                "set data.mean and data.std instead"
            )
        return infer(schema, self.bundle.signature, [], self.test)

    @property
    def schema(self) -> Schema:
        """The population's schema if its data is on this machine, and otherwise the stated one."""
        return self.population.schema if _is_here(self.experiment.data.train) else self.stated_schema


def _is_here(source: str | None) -> bool:
    return bool(source and (source in BUILTIN_DATA or is_reference(source) or Path(source).exists()))
