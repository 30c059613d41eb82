"""A SuperNode starts a process for every message, so a model is prepared once and used from the cache."""

import tempfile
from pathlib import Path

from fedort.core.errors import InputError
from fedort.core.experiment import Experiment
from fedort.core.files import cache_folder
from fedort.preparation import build_bundle, cache
from fedort.preparation.identity import check_agreement
from fedort.store.bundle import Bundle


def bundle_for(experiment: Experiment) -> Bundle:
    model, seed = experiment.model, experiment.seed
    if model.path and Path(model.path).is_dir():
        check_agreement(model, given := Bundle.open(Path(model.path)).verify())
        return given
    if found := cache.find(model, seed):
        return found
    with tempfile.TemporaryDirectory(prefix="fedort-") as scratch:
        build_bundle(model, seed, Path(scratch, "bundle"))
    if found := cache.find(model, seed):
        return found
    raise InputError(
        f"{cache_folder()} cannot be written. Set XDG_CACHE_HOME, or give model.path a prepared bundle"
    )
