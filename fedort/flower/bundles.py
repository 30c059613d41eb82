"""Private copies of bundles, since another process may remove or replace one in the cache."""

import shutil
import tempfile
import weakref
from pathlib import Path

from fedort.config.experiment import Experiment
from fedort.preparation.prepare import build_bundle
from fedort.store.bundle import Bundle


def bundle_for(experiment: Experiment) -> Bundle:
    """A temporary bundle that lasts as long as the object. Only a machine's first has to be prepared."""
    scratch = tempfile.mkdtemp(prefix="fedort-")
    try:
        bundle = build_bundle(experiment.model, experiment.seed, Path(scratch, "bundle"))
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(bundle, shutil.rmtree, scratch, ignore_errors=True)
    return bundle
