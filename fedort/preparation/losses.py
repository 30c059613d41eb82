"""The built-in losses, reduced as PyTorch's are. Each is a sum and a count, so that batches add up."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedort.config.settings import Loss
from fedort.core.signature import Field
from fedort.graph.builder import Value, as_value, op
from fedort.graph.nodes import INT64
from fedort.preparation.gradients.guards import UNGUARDED
from fedort.preparation.outputs import binary_logits, class_logits
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.shapes import along, as_float, count_of
from fedort.preparation.tracing.trace import fixed_sizes, rank, seen_sizes
from fedort.store.bundle import SHAPE_CHECK

Feed = Callable[[Field], Value]  # makes a graph input for a field of the data


@dataclass(frozen=True)
class Term:
    """One term of the loss, whose value is `total / count`."""

    total: Value
    count: Value
    compared: tuple[Value, Value] = (None, None)  # the scores that it reads, and their targets
    correct: Value = None  # for classifiers: how many labels were predicted, and out of how many
    labels: Value = None
    looked_through: str | None = None


def builtin_term(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    if loss.kind == "cross-entropy":
        return _cross_entropy(loss, output, name, feed)
    bounds = (0, 1) if loss.kind == "bce" else (None, None)
    field = Field(loss.target, "float32", tuple(seen_sizes(output)[1:]), True, *bounds)
    target = _same_shape(feed(field), output, loss.target)
    count = count_of(output, range(rank(output)))
    if loss.kind == "bce":
        logits, note = binary_logits(output)
        hits = as_float(op.Equal(op.Greater(logits, 0.0), op.Greater(target, 0.5)))
        return Term(
            _sum(op.Softplus(logits) - logits * target), count, (logits, target), _sum(hits), count, note
        )
    error = output - target
    if loss.kind == "huber":
        near = op.Clip(error, -loss.delta, loss.delta)
        return Term(_sum(near * (error - 0.5 * near)), count, (output, target))
    return Term(
        op("ReduceSumSquare" if loss.kind == "mse" else "ReduceL1", error, keepdims=0),
        count,
        (output, target),
    )


def _cross_entropy(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    axes, sizes = rank(output), seen_sizes(output)
    axis = (-1 if axes <= 3 else 1) if loss.class_axis is None else loss.class_axis
    if axes < 2 or (-axes < axis < axes and axis and sizes[axis] == 1):
        raise Refusal(
            f"output {name} has one value where cross-entropy needs one for each class; "
            'use loss = "bce" or "mse"'
        )
    if not -axes < axis < axes or axis == 0 or (classes := sizes[axis]) is None:
        raise Refusal(f"axis {axis} of output {name} cannot hold the classes; set model.class_axis")
    if loss.class_weights and len(loss.class_weights) != classes:
        raise Refusal(f"model.loss: there are {len(loss.class_weights)} class_weights for {classes} classes")
    axis %= axes
    logits, note = class_logits(output, axis, name)
    predicted = op.ArgMax(logits, axis=axis)
    shape = tuple(sizes[1:axis] + sizes[axis + 1 :])
    given = feed(Field(loss.target, "int64", shape, True, 0, classes - 1, loss.ignore_index))
    labels = _same_shape(op.Unsqueeze(given, [axis]), predicted, loss.target)

    weights = counted = None
    if loss.ignore_index is not None:
        kept = op.Not(op.Equal(labels, loss.ignore_index))
        labels, weights = labels * op.Cast(kept, to=INT64), as_float(kept)
        counted = weights
    class_weights = None if loss.class_weights is None else np.array(loss.class_weights, np.float32)
    if class_weights is not None:
        weights = _times(op.Gather(class_weights, labels), counted)

    log_p = op.LogSoftmax(logits, axis=axis)
    log_p.producer().meta[UNGUARDED] = True
    total = -_sum(_times(op.GatherElements(log_p, labels, axis=axis), weights))
    if smoothing := loss.label_smoothing:
        everywhere = _times(log_p, None if class_weights is None else along(class_weights, axis, axes))
        total = total * (1 - smoothing) - _sum(_times(everywhere, counted)) * (smoothing / classes)
    positions = count_of(logits, [a for a in range(axes) if a != axis])
    correct = _sum(_times(as_float(op.Equal(predicted, labels)), counted))
    count, judged = (positions if v is None else _sum(v) for v in (weights, counted))
    return Term(total, count, (logits, given), correct, judged, note)


def _sum(x: Value) -> Value:
    return op.ReduceSum(x, keepdims=0)


def _times(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _same_shape(target: Value, output: Value, name: str) -> Value:
    """Where sizes are free, make the graph fail on a target of another shape, which ORT would broadcast."""
    if None not in fixed_sizes(output)[1:]:
        return target
    mismatch = op.ReduceSum(op.Abs(op.Shape(target) - op.Shape(output)), keepdims=0)
    zero = op.Gather(as_value([0]), mismatch)
    zero.producer().name = SHAPE_CHECK + name
    return op.Reshape(target, op.Shape(target) + zero)
