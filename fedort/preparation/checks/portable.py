"""The portable graph must compute what the training graph does, whose gradients have been checked."""

from collections.abc import Sequence

import numpy as np

from fedort.core.arrays import Array
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.module import TrainingModule
from fedort.engine.portable import PortableModule
from fedort.engine.runtime import gist
from fedort.engine.training import OrtModule
from fedort.graph.structure import Refusal
from fedort.preparation.checks.gradient import ALL_CORES, PLAIN, jittered
from fedort.preparation.tracing.trace import announce
from fedort.store.bundle import Bundle

_TOLERANCE = 1e-3  # of a tensor's largest value
_ROUNDING = 1e-5  # of the largest gradient, since one that should be zero is all rounding


def check_portable(bundle: Bundle, batches: Sequence[Dataset]) -> None:
    """Whatever differs on one batch, perhaps at a kink, is tried again on the next."""
    announce("running the portable graph")
    suspects: list[str] | None = None
    try:
        modules = [kind(bundle, PLAIN, ALL_CORES, fused=False) for kind in (OrtModule, PortableModule)]
        for attempt, batch in enumerate(batches):
            weights = jittered(bundle, np.random.default_rng(attempt))
            differing = _differing(*(_results(module, weights, batch, attempt) for module in modules))
            suspects = [name for name in differing if suspects is None or name in suspects]
            if not suspects:
                return
    except Exception as error:  # ORT's errors share no narrower base
        raise Refusal(f"its graph in standard operators does not run: {gist(error)}") from None
    raise Refusal(f"in standard operators, {(suspects or [])[-1]} comes out differently")


def _results(module: TrainingModule, weights: Array, batch: Dataset, key: int) -> list[dict[str, Array]]:
    module.set_weights(weights)
    loss, manifest = module.backward(batch, key), module.manifest
    statistics = [p.name for p in manifest.parameters if p.role == "statistic"]
    return [
        {f"the gradient of {p.name}": tensors.read(module.gradient(p.name)) for p in manifest.trainable},
        {name: tensors.read(module.parameter(name)) for name in statistics},
        {"the loss": np.array(loss)},
    ]


def _differing(expected: list[dict[str, Array]], actual: list[dict[str, Array]]) -> list[str]:
    names = []
    for wanted, found in zip(expected, actual, strict=True):
        scales = {name: np.abs(a[np.isfinite(a)]).max(initial=0) for name, a in wanted.items()}
        floor = _ROUNDING * max(scales.values(), default=0)
        names += [
            name
            for name, scale in scales.items()
            if not np.allclose(found[name], wanted[name], 0, _TOLERANCE * scale + floor, equal_nan=True)
        ]
    return names
