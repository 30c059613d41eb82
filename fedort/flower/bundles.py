"""A SuperNode starts a process for every message, so a model is prepared once and kept on disk."""

import hashlib
import json
import os
import tempfile
from importlib import metadata
from pathlib import Path

from fedort.core.errors import InputError
from fedort.core.experiment import Experiment
from fedort.core.files import PARTIAL, file_digest
from fedort.preparation import build_bundle
from fedort.preparation.identity import check_agreement, portable_settings
from fedort.store.bundle import FORMAT, Bundle, is_bundle


def bundle_for(experiment: Experiment) -> Bundle:
    model = experiment.model
    path = Path(model.path or "")
    if model.path and path.is_dir():
        check_agreement(model, bundle := Bundle.open(path).verify())
        return bundle
    recipe = [portable_settings(model), experiment.seed, FORMAT, metadata.version("fedort")]
    while True:
        bundle = _cached(experiment, hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32])
        # Only a prepared model says which other files hold its weights.
        found = {name: file_digest(path.parent / name) for name in bundle.index.external_data}
        if found == bundle.index.external_data:
            return bundle
        recipe.append(found)


def _cached(experiment: Experiment, key: str) -> Bundle:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedort", "bundles")
    folder = cache / key
    try:
        if not is_bundle(folder):
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(PARTIAL, dir=cache) as scratch:
                build_bundle(experiment.model, experiment.seed, Path(scratch, key)).folder.rename(folder)
    except OSError as error:
        if not os.path.isdir(folder):  # noqa: PTH112  Or else another node on this machine got there first.
            raise InputError(
                f"{cache}: {error.strerror}. Set XDG_CACHE_HOME, or give model.path a prepared bundle"
            ) from None
    try:
        return Bundle.open(folder).verify()
    except InputError:
        raise InputError(f"{folder}: this cached bundle is damaged; delete the folder") from None
