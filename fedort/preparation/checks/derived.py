"""Whatever is derived from the portable graph, for an engine or for the CPU, must compute what it does."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Array
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.evaluator import Evaluator
from fedort.engine.loading import load_module
from fedort.engine.runtime import gist
from fedort.preparation.checks.gradient import ALL_CORES, jittered
from fedort.preparation.tracing.trace import announce
from fedort.store.bundle import Bundle

Results = list[dict[str, Array]]  # in groups of like size

_TOLERANCE = 1e-3  # of a tensor's largest value
_ROUNDING = 1e-5  # of the largest gradient, since one that should be zero is all rounding


class Comparison:
    """Compares other forms with the bundle's portable graph, whose gradients have been checked."""

    def __init__(self, bundle: Bundle, batches: Sequence[Dataset], evaluates: bool = True) -> None:
        self._batches, self._evaluates = batches, evaluates
        self._expected = cache(lambda attempt: self._results(bundle, "portable", attempt))

    def fault(self, bundle: Bundle, engine: str) -> str | None:
        """What the engine gets wrong on this bundle. A difference counts only if every batch shows it."""
        announce(f"running the {engine} engine")
        suspects: list[str] | None = None
        for attempt in range(len(self._batches)):
            if not np.isfinite(self._expected(attempt)[-1]["the loss"]):
                continue
            try:
                differing = _differing(self._expected(attempt), self._results(bundle, engine, attempt))
            except Exception as error:  # ORT's errors share no narrower base
                return gist(error)
            if not (suspects := [name for name in differing if suspects is None or name in suspects]):
                return None
        return f"{(suspects or ['the loss'])[-1]} comes out differently"

    def _results(self, bundle: Bundle, engine: str, attempt: int) -> Results:
        module = load_module(bundle, plain.gradients(bundle.manifest), replace(ALL_CORES, engine=engine))
        gradients = plain.gradient_tensors(module.program, bundle.manifest)
        module.set_weights(weights := jittered(bundle, np.random.default_rng(attempt)))
        loss, manifest = module.backward(batch := self._batches[attempt], attempt), module.manifest
        statistics = [p.name for p in manifest.parameters if p.role == "statistic"]
        scores = [Evaluator(bundle, ALL_CORES).score(weights, batch).loss] if self._evaluates else []
        return [
            {f"the gradient of {name}": tensors.read(module.tensor(own)) for name, own in gradients.items()},
            {name: tensors.read(module.tensor(name)) for name in statistics},
            {"the loss in evaluation": np.array(scores)},
            {"the loss": np.array(loss)},
        ]


def _differing(expected: Results, actual: Results) -> list[str]:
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
