"""The bundles that are committed, for machines that cannot prepare. Run as a module, this renews them."""

import shutil
import tempfile
from pathlib import Path

import fedort
from fedort.demo.digits import BUNDLE as DEMO
from fedort.engine.runtime import has_training
from tests.support import bundles, federation

SMALL, TWO_LAYERS = (Path(__file__).parents[1] / "bundles" / name for name in ("small", "two_layers"))
# For each, a function that writes its source into a folder.
SOURCES = {
    DEMO: lambda folder: DEMO.with_name("experiment.toml"),
    SMALL: lambda folder: federation.write_model(folder / "model.onnx"),
    TWO_LAYERS: bundles.write_model,
}


def obtain(committed, folder):
    """The bundle, in `folder`: prepared afresh wherever that can be done."""
    if has_training():
        return fedort.prepare(SOURCES[committed](folder), folder / "bundle")
    return shutil.copytree(committed, folder / "bundle")


if __name__ == "__main__":
    for committed, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(fedort.prepare(source(Path(scratch)), committed))
