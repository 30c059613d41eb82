"""Whether a loss is a mean over examples, so that evaluation may add it up batch by batch."""

import numpy as np
import onnx_ir as ir

from fedort.engine.runtime import cpu_session
from fedort.graph.serialization import with_inputs
from fedort.graph.structure import cloned
from fedort.preparation.artifacts import finished
from fedort.preparation.checks.gradient import jittered, sample_batches
from fedort.preparation.passes.noise_off import switch_off_noise
from fedort.store.bundle import EVAL_OUTPUTS, Bundle

_TOLERANCE = 1e-4


def couples_examples(evaluation: ir.Model, bundle: Bundle) -> bool:
    """Whether the loss of two like batches together differs from their sum, as Cox's does."""
    switch_off_noise(model := cloned(evaluation))
    proto, frozen = with_inputs(finished(model))
    del proto.graph.value_info[:]
    session = cpu_session(proto.SerializeToString(), 0, optimize=False)
    weights = frozen | bundle.manifest.split(jittered(bundle, np.random.default_rng(0)))
    one, other = sample_batches(bundle, evaluation.graph.inputs)[::2]
    both = {name: np.concatenate([array, other.arrays[name]]) for name, array in one.arrays.items()}
    whole, first, second = (
        session.run(EVAL_OUTPUTS[:1], {**weights, **arrays})[0] for arrays in (both, one.arrays, other.arrays)
    )
    return bool((np.abs(whole - first - second) > _TOLERANCE * (np.abs(first) + np.abs(second))).any())
