"""The real exports in tests/models, each with the weights that its own framework reached."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import fedort
from fedort.preparation.pipeline import build
from tests.support.bundles import MODELS, initializers

CASES = sorted(MODELS.glob("*/"))


def bundle_of(case, cache=None):
    """The case's bundle, which must not be altered. It is prepared once for all of a test run's workers."""
    home = Path(cache or os.environ["PREPARED_CASES"], case.name)
    if not home.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=home.parent))
        build(fedort.Experiment.load(case / "experiment.toml").model, 0, folder)
        with suppress(OSError):  # another worker was quicker
            folder.rename(home)
    return home


def train_case(case, bundle, output, **options):
    """Train as the case's experiment says, and return the export's path."""
    experiment = fedort.Experiment.load(case / "experiment.toml")
    trainer = fedort.Trainer(bundle, lr=experiment.local.lr, fused=True, **options)
    trainer.fit(experiment.data.train, epochs=experiment.local.epochs, batch_size=experiment.local.batch_size)
    return trainer.export(output)


def assert_as_expected(case, export):
    trained = initializers(export)
    for name, expected in np.load(case / "expected.npz").items():
        np.testing.assert_allclose(
            trained[name], expected, rtol=0, atol=1e-5, err_msg=f"{export.name}: {name}"
        )
