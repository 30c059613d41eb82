"""The gradient check for one node at a time. It is exact where a node is linear, and it can name a node."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedort.core.arrays import Array
from fedort.graph.structure import operands
from fedort.preparation.checks.differences import agrees, dot, noise, norm
from fedort.preparation.gradients import Step
from fedort.preparation.gradients.normalization import BATCH_STATISTICS
from fedort.preparation.tracing.trace import assume, is_float, run_node, shapes, trace

# Linear in each operand, and with enough attributes and sizes to go wrong in some combination.
_LINEAR = {
    "AveragePool", "Col2Im", "Compress", "Concat", "Conv", "ConvTranspose", "CumSum", "DepthToSpace",
    "Einsum", "Expand", "Gather", "GatherElements", "GatherND", "Gemm", "MatMul", "MaxUnpool", "Pad",
    "Resize", "ReverseSequence", "ScatterElements", "ScatterND", "Slice", "SpaceToDepth", "Split", "Tile",
    "Trilu",
}  # fmt: skip
_TOLERANCE = 2e-3


def wrong_linear_step(steps: Sequence[Step]) -> Step | None:
    """The first linear node whose gradient is not its exact adjoint.

    For a linear f and any v and g, g·f(v) must equal v·gradient(g). No step size comes into it.
    """
    distinct = {_kind(step): step for step in steps if step.node.op_type in _LINEAR}
    random = np.random.default_rng(0)
    for step in distinct.values():
        for at, x, gradient in _gradients(step, random):
            v, offset = noise(random, x.shape), _outputs(step, at, np.zeros_like(x))
            measured = dot(_outputs(step, at, v) - offset, _incoming(step))
            allowed = _TOLERANCE * norm(gradient) + 1e-6 * (norm(offset) + 1)
            if gradient.shape != x.shape or abs(measured - dot(v, gradient)) > allowed:
                return step
    return None


def suspect_step(steps: Sequence[Step]) -> Step | None:
    """The node nearest the loss whose own gradient disagrees with finite differences."""
    random = np.random.default_rng(0)
    for step in steps:
        if BATCH_STATISTICS not in step.node.metadata_props:  # its rule spans several nodes
            for at, x, gradient in _gradients(step, random):
                base = _pull(step, at, 0, x)
                size = norm(gradient) * norm(x) + abs(base)
                if gradient.shape != x.shape or not agrees(
                    partial(_pull, step, at, base), x, gradient, size, 1e-6 * size, 0
                ):
                    return step
    return None


def first_nan(steps: Sequence[Step]) -> Step | None:
    """The first node whose output holds NaN on the samples."""
    for step in reversed(steps):
        if any(np.isnan(trace(y).samples[0]).any() for y in step.node.outputs if y.name and is_float(y)):
            return step
    return None


def _kind(step: Step) -> str:
    """A key that is equal for nodes so alike that one check covers them all."""
    samples = [trace(value).samples[0] for value in step.node.inputs if value is not None]
    inputs = [s.tolist() if s.dtype.kind != "f" and s.size <= 16 else s.shape for s in samples]
    return repr((step.node.op_type, dict(step.node.attributes), inputs, step.needed))


def _gradients(step: Step, random: np.random.Generator) -> Iterator[tuple[int, Array, Array]]:
    """Run the rule's nodes on a random incoming gradient. Yields each operand's place, value and result."""
    for result in step.results:
        if result is not None:
            result.meta.pop("trace", None)
    for output, incoming in zip(step.node.outputs, step.gradients, strict=False):
        if incoming is not None:
            assume(
                incoming, replace(trace(output), samples=[noise(random, shape) for shape in shapes(output)])
            )
    for at, (value, needed) in enumerate(zip(operands(step.node), step.needed, strict=True)):
        if needed:
            x, result = trace(value).samples[0], step.results[at] if at < len(step.results) else None
            yield at, x, np.zeros_like(x) if result is None else trace(result).samples[0]


def _outputs(step: Step, at: int, x: Array) -> Array:
    """The outputs that have a gradient, flat, with one operand replaced. Masking values do not count."""
    arguments = [None if value is None else trace(value).samples[0] for value in operands(step.node)]
    outputs = run_node(step.node, [*arguments[:at], x, *arguments[at + 1 :]])
    flat = np.concatenate([y.ravel() for y, g in zip(outputs, step.gradients, strict=False) if g is not None])
    return np.where(np.abs(flat) < 1e30, flat, 0)


def _incoming(step: Step) -> Array:
    return np.concatenate([trace(g).samples[0].ravel() for g in step.gradients if g is not None])


def _pull(step: Step, at: int, base: float, x: Array) -> float:
    return dot(_outputs(step, at, x), _incoming(step)) - base
