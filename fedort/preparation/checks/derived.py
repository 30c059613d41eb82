"""Whatever is derived from the portable graph, for an engine or for the CPU, must compute what it does."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Array
from fedort.core.mapping import release
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.evaluator import Evaluator
from fedort.engine.loading import load_module
from fedort.engine.module import TrainingModule
from fedort.engine.runtime import gist
from fedort.preparation.checks.gradient import ALL_CORES, jittered, nudged
from fedort.preparation.tracing.trace import announce
from fedort.store.bundle import Bundle

Results = list[dict[str, Array]]  # in groups of like size

_TOLERANCE = 1e-3  # of a tensor's largest value
_ROUNDING = 1e-5  # of the largest gradient, since one that should be zero is all rounding
_NUDGE = 1e-5  # of each weight, which is a few times what a layer rounds by


class Comparison:
    """Compares other forms with the bundle's portable graph, whose gradients have been checked."""

    def __init__(self, checked: TrainingModule, batches: Sequence[Dataset], evaluates: bool = True) -> None:
        self._batches, self._evaluates = batches, evaluates
        reference = cache(lambda: (checked, self._evaluator(checked.bundle)))
        self._expected = cache(lambda attempt, nudge=0: self._results(*reference(), attempt, nudge))

    def fault(self, bundle: Bundle, engine: str) -> str | None:
        """What the engine gets wrong on this bundle. A difference counts only if every batch shows it."""
        announce(f"running the {engine} engine")
        release()  # of the model's own file, which making a form may have read again
        suspects: list[str] | None = None
        loaded = cache(lambda: self._load(bundle, engine))
        for attempt in range(len(self._batches)):
            if not np.isfinite((expected := self._expected(attempt))[-1]["the loss"]):
                continue
            try:
                actual = self._results(*loaded(), attempt)
            except Exception as error:  # ORT's errors share no narrower base
                return gist(error)
            # Among millions of ReLUs, another rounding tips a few over. A nudge shows what that does.
            differing = _differing(expected, actual, expected)
            differing = differing and _differing(expected, actual, self._expected(attempt, _NUDGE))
            if not (suspects := [name for name in differing if suspects is None or name in suspects]):
                return None
        return f"{(suspects or ['the loss'])[-1]} comes out differently"

    def _load(self, bundle: Bundle, engine: str) -> tuple[TrainingModule, Evaluator | None]:
        module = load_module(bundle, plain.gradients(bundle.manifest), replace(ALL_CORES, engine=engine))
        return module, self._evaluator(bundle)

    def _evaluator(self, bundle: Bundle) -> Evaluator | None:
        return Evaluator(bundle, ALL_CORES) if self._evaluates else None

    def _results(
        self, module: TrainingModule, evaluator: Evaluator | None, attempt: int, nudge: float = 0
    ) -> Results:
        bundle, random = module.bundle, np.random.default_rng(attempt)
        gradients = plain.gradient_tensors(module.program, bundle.manifest)
        module.set_weights(weights := nudged(jittered(bundle, random), nudge, random))
        loss, manifest = module.backward(batch := self._batches[attempt], attempt), module.manifest
        statistics = [p.name for p in manifest.parameters if p.role == "statistic"]
        scores = [evaluator.score(weights, batch).loss] if evaluator else []
        return [
            {f"the gradient of {name}": tensors.read(module.tensor(own)) for name, own in gradients.items()},
            {name: tensors.read(module.tensor(name)) for name in statistics},
            {"the loss in evaluation": np.array(scores)},
            {"the loss": np.array(loss)},
        ]


def _differing(expected: Results, actual: Results, nudged: Results) -> list[str]:
    names = []
    for wanted, found, moved in zip(expected, actual, nudged, strict=True):
        floor = _ROUNDING * max(map(_largest, wanted.values()), default=0)
        for name, array in wanted.items():
            with np.errstate(invalid="ignore"):
                allowed = _TOLERANCE * _largest(array) + floor + 2 * _largest(moved[name] - array)
            names += [] if np.allclose(found[name], array, 0, allowed, equal_nan=True) else [name]
    return names


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))
