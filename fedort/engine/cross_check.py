"""Compares a model's gradients on a GPU with the CPU's before it trains there.

`prepare` has checked them only on a CPU, and a GPU's kernel can be wrong for some sizes without failing.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.compute import Compute
from fedort.engine.gpu.availability import CHECKS
from fedort.engine.graph_files import graph_session, read_graph
from fedort.engine.module import TrainingModule, random_key
from fedort.engine.probing import giving, made_up, made_up_weights
from fedort.rounds.program import Program
from fedort.store.bundle import PORTABLE_GRAPH, RANDOM_KEY, Bundle

_LOSS = "the loss"
_TOLERANCE = 20  # times the GPU's rounding, as a share of a gradient's norm

_passed: set[tuple[Path, str, Compute]] = set()


def cross_check(
    bundle: Bundle, compute: Compute, load: Callable[[Bundle, Program, Compute], TrainingModule]
) -> None:
    """Raise InputError, which names a node if it can, unless the GPU agrees on a made-up batch."""
    if not compute.gpu or (key := (bundle.folder, bundle.digest, compute)) in _passed:
        return
    rounding, random = compute.gpu.api.rounding, np.random.default_rng(0)
    batch, program = made_up(bundle, bundle.index.sample_sizes[0][0]), plain.gradients(bundle.manifest)
    weights = bundle.manifest.join(made_up_weights(bundle.manifest))  # a device has no initial ones

    reference = load(bundle, program, replace(compute, device="cpu", threads=0))
    expected = _gradients(reference, weights, batch)
    # Rounding tips ReLUs over, and in a deep model that moves a gradient far. A nudge shows how far.
    nudged: Array = weights * (1 + rounding * _noise(random, weights.size))
    moved = _gradients(reference, nudged, batch)
    del reference
    found = _gradients(load(bundle, program, compute), weights, batch)
    largest = max(_norm(gradient) for name, gradient in expected.items() if name != _LOSS)
    for name, gradient in expected.items():
        floor = 1 if name == _LOSS else largest  # since what should be zero is all rounding
        allowed = _TOLERANCE * rounding * (_norm(gradient) + floor) + 4 * _norm(moved[name] - gradient)
        if np.isfinite(allowed) and not _norm(found[name] - gradient) <= allowed:
            place = _first_to_differ(bundle, compute, weights, batch, rounding) or name
            raise InputError(
                f"--device {compute.device}: {place} comes out differently there than on the CPU, so the "
                f"model would train wrongly. Use another device, or set {CHECKS}=0 to train regardless"
            )
    _passed.add(key)


def _gradients(module: TrainingModule, weights: Weights, batch: Dataset) -> dict[str, Array]:
    module.set_weights(weights)
    loss, names = module.backward(batch, 0), plain.gradient_tensors(module.program, module.manifest)
    gradients = {f"the gradient of {name}": tensors.read(module.tensor(own)) for name, own in names.items()}
    return {_LOSS: np.array(loss)} | gradients


def _first_to_differ(
    bundle: Bundle, compute: Compute, weights: Weights, batch: Dataset, rounding: float
) -> str | None:
    if bundle.is_large or not (bundle.folder / PORTABLE_GRAPH).exists():  # a large one's values would not fit
        return None
    model = read_graph(bundle, PORTABLE_GRAPH, compute)
    makers = {node.output[0]: node for node in model.graph.node if node.output[0]}
    feeds: Mapping[str, Array] = {**bundle.manifest.split(weights), **batch.arrays, RANDOM_KEY: random_key(0)}
    results = []
    for where in replace(compute, device="cpu"), compute:
        session = graph_session(giving(model, makers), bundle, where, optimize=False)
        results.append(session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()}))
    for node, expected, found in zip(makers.values(), *results, strict=True):
        if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
            finite = np.abs(expected) < 1e30  # a mask's values would drown the others
            allowed = _TOLERANCE * rounding * (_norm(expected[finite]) + 1)
            if found.shape != expected.shape or not _norm(found[finite] - expected[finite]) <= allowed:
                return node.doc_string or f"node {node.name} ({node.op_type})"
    return None


def _noise(random: np.random.Generator, size: int) -> Array:
    return random.standard_normal(size, np.float32)


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))
