"""Whether a loss is a mean over examples, so that evaluation may add it up batch by batch."""

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.data.dataset import Dataset
from fedort.engine.runtime import cpu_session
from fedort.graph.structure import cloned
from fedort.preparation.artifacts import finished
from fedort.preparation.passes.noise_off import switch_off_noise
from fedort.store.bundle import EVAL_OUTPUTS

_TOLERANCE = 1e-4


def couples_examples(evaluation: ir.Model, weights: dict[str, Array], one: Dataset, other: Dataset) -> bool:
    """Whether the loss of two like batches together differs from their sum, as Cox's does."""
    switch_off_noise(model := cloned(evaluation))
    session = cpu_session(finished(model, list(model.graph.outputs)).SerializeToString(), 0, optimize=False)
    both = {name: np.concatenate([array, other.arrays[name]]) for name, array in one.arrays.items()}
    whole, first, second = (
        session.run(EVAL_OUTPUTS[:1], {**weights, **arrays})[0] for arrays in (both, one.arrays, other.arrays)
    )
    return bool((np.abs(whole - first - second) > _TOLERANCE * (np.abs(first) + np.abs(second))).any())
