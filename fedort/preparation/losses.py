"""The built-in losses, reduced as PyTorch's are. Each is a sum and a count, so that batches add up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedort.config.settings import Loss
from fedort.config.settings.model import REGRESSIONS
from fedort.core.arrays import Array
from fedort.core.signature import IGNORED, Field, Prediction
from fedort.graph.builder import Value, as_value, op
from fedort.graph.nodes import INT64
from fedort.preparation.gradients.guards import UNGUARDED
from fedort.preparation.outputs import binary_logits, class_logits
from fedort.preparation.refusal import Refusal
from fedort.preparation.rows import rows_of
from fedort.preparation.tracing.shapes import along, as_float, count_of, counting
from fedort.preparation.tracing.trace import fixed_sizes, rank, seen_sizes, shapes
from fedort.store.bundle import SHAPE_CHECK

Feed = Callable[[Field], Value]  # makes a graph input for a field of the data


@dataclass(frozen=True)
class Term:
    """One term of the loss, whose value is `total / count`."""

    total: Value
    count: Value
    prediction: Prediction | None = None
    compared: tuple[Value, Value] = (None, None)  # the scores that it reads, and their targets
    correct: Value = None  # for classifiers: how many labels were predicted, and out of how many
    labels: Value = None
    looked_through: str | None = None


def builtin_term(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    if loss.kind == "cox":
        return _cox(loss, output, name, feed)
    if loss.kind == "next-token":
        return _next_token(loss, output, name, feed)
    if loss.kind in REGRESSIONS:
        return _regression(loss, output, name, feed)
    is_binary = (
        loss.kind == "bce"
        or rank(output) < 2
        or loss.multilabel
        or seen_sizes(output)[_class_axis(loss, output, name)] == 1
    )
    return (_by_sigmoid if is_binary and loss.kind != "cross-entropy" else _by_softmax)(
        loss, output, name, feed
    )


def _like_output(
    loss: Loss, output: Value, feed: Feed, low: int | None = None, high: int | None = None
) -> Value:
    field = Field(loss.target, "float32", tuple(seen_sizes(output)[1:]), True, low, high)
    return _same_shape(feed(field), output, loss.target)


def _regression(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    target, sizes = _like_output(loss, output, feed), seen_sizes(output)[1:]
    error = output - target
    if loss.kind == "huber":
        near = op.Clip(error, -loss.delta, loss.delta)
        total = _sum(near * (error - 0.5 * near))
    else:
        total = op("ReduceSumSquare" if loss.kind == "mse" else "ReduceL1", error, keepdims=0)
    columns = sizes[0] if len(sizes) == 1 else None
    is_dense = not columns and any(size != 1 for size in sizes)
    prediction = Prediction("values", columns or 1, loss.kind, name, loss.target, columns and 1, is_dense)
    return Term(total, count_of(output, range(rank(output))), prediction, (output, target))


def _by_sigmoid(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    """BCE, and the focal and Dice losses of labels that are each present or absent."""
    target, (logits, note) = _like_output(loss, output, feed, 0, 1), binary_logits(output)
    axes, sizes = rank(output), seen_sizes(output)
    axis = loss.class_axis
    if axis is None and axes in (2, 4, 5):  # pictures' channels are the shorter of the two ends
        axis = axes - 1 if (sizes[-1] or math.inf) < (sizes[1] or math.inf) else 1
    axis = axis % axes if axis and sizes[axis] else None
    labels = (sizes[axis] if axis else None) or 1
    total = count = judged = count_of(output, range(axes))
    if loss.ignore_index is not None:
        raise Refusal(f"model.loss: ignore_index needs classes, and output {name} has a score for each label")
    if loss.kind == "dice":
        total, count = _dice(loss, op.Sigmoid(logits), target, axis)
    elif loss.kind == "bce" and not (loss.pos_weight or loss.class_weights):
        total = _sum(op.Softplus(logits) - logits * target)
    else:
        negative, positive = _two_weights(loss, labels)
        of_positive = along(positive, axis, axes) if axis and len(positive) > 1 else float(positive[0])
        present, absent = op.Softplus(-logits) * target, op.Softplus(logits) * (1.0 - target)
        if loss.kind == "focal":
            doubt = op.Sigmoid(-logits) * target + op.Sigmoid(logits) * (1.0 - target)
            weight = target * of_positive + (1.0 - target) * negative
            total = _sum(_focused(loss, present + absent, doubt) * weight)
        else:
            total = _sum(present * of_positive + absent * negative)
    hits = _sum(as_float(op.Equal(op.Greater(logits, 0.0), op.Greater(target, 0.5))))
    is_dense = any(size != 1 for at, size in enumerate(sizes) if at not in (0, axis))
    kind: Literal["labels", "classes"] = "labels" if labels > 1 else "classes"
    prediction = Prediction(
        kind,
        max(labels, 2),
        loss.kind,
        name,
        loss.target,
        axis if labels > 1 else None,
        is_dense,
        note and "Sigmoid",
    )
    return Term(total, count, prediction, (logits, target), hits, judged, note)


def _two_weights(loss: Loss, labels: int) -> tuple[float, Array]:
    """The weight of an absent label, and those of the present ones."""
    if loss.class_weights and len(loss.class_weights) != 2:
        raise Refusal("model.loss: here class_weights has two values, for 0 and for 1; see also pos_weight")
    if len(loss.pos_weight or [1]) not in (1, labels):
        raise Refusal(
            f"model.loss: there are {len(loss.pos_weight or ())} values in pos_weight for {labels} labels"
        )
    both = loss.class_weights or (None if loss.alpha is None else (1 - loss.alpha, loss.alpha))
    return both[0] if both else 1.0, np.array(both[1:] if both else loss.pos_weight or [1], np.float32)


def _class_axis(loss: Loss, output: Value, name: str) -> int:
    axes = rank(output)
    axis = (-1 if axes <= 3 else 1) if loss.class_axis is None else loss.class_axis
    if not -axes < axis < axes or axis == 0 or seen_sizes(output)[axis] is None:
        raise Refusal(f"axis {axis} of output {name} cannot hold the classes; set model.class_axis")
    return axis % axes


def _by_softmax(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    """Cross-entropy, and the focal and Dice losses of one class among several."""
    axes, sizes = rank(output), seen_sizes(output)
    if axes < 2 or (classes := sizes[axis := _class_axis(loss, output, name)] or 1) == 1:
        raise Refusal(
            f"output {name} has one value where cross-entropy needs one for each class; "
            'use loss = "bce" or "mse"'
        )
    if loss.class_weights and len(loss.class_weights) != classes:
        raise Refusal(f"model.loss: there are {len(loss.class_weights)} class_weights for {classes} classes")
    if loss.alpha is not None and classes > 2:
        raise Refusal(f"model.loss: alpha weighs two classes, and there are {classes}; set class_weights")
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
    own = op.GatherElements(log_p, labels, axis=axis)
    if loss.kind == "focal":
        alphas = (
            None
            if loss.alpha is None
            else op.Gather(np.array([1 - loss.alpha, loss.alpha], np.float32), labels)
        )
        own = _times(_focused(loss, own, 1.0 - op.Exp(own)), alphas)
    total = -_sum(_times(own, weights))
    if smoothing := loss.label_smoothing:
        everywhere = _times(log_p, None if class_weights is None else along(class_weights, axis, axes))
        total = total * (1 - smoothing) - _sum(_times(everywhere, counted)) * (smoothing / classes)
    positions = count_of(logits, [a for a in range(axes) if a != axis])
    correct = _sum(_times(as_float(op.Equal(predicted, labels)), counted))
    count, judged = (positions if v is None else _sum(v) for v in (weights, counted))
    if loss.kind == "dice":
        one_hot = as_float(op.Equal(labels, np.arange(classes).reshape(-1, *[1] * (axes - 1 - axis))))
        total, count = _dice(loss, _times(op.Exp(log_p), counted), _times(one_hot, counted), axis)
    prediction = Prediction(
        "classes", classes, loss.kind, name, loss.target, axis, any(size != 1 for size in shape), note
    )
    return Term(total, count, prediction, (logits, given), correct, judged, note)


def _next_token(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    """The cross-entropy of each position's scores with the next position's label, as a mean over tokens."""
    tokens, sizes = output.graph.inputs[0], seen_sizes(output)
    if len(sizes) != 3 or not sizes[2] or shapes(tokens) != [shape[:2] for shape in shapes(output)]:
        raise Refusal(
            "the next-token loss needs a first input of tokens, shaped (batch, length), and output "
            f"{name} shaped (batch, length, vocabulary)"
        )
    given = feed(Field(loss.target, "int64", (sizes[1],), True, 0, sizes[2] - 1, IGNORED, shifted=True))
    later = op.Slice(_same_shape(given, tokens, loss.target), [1], [2**31], [1])
    following = op.Reshape(op.Pad(later, [0, 0, 0, 1], IGNORED), [-1])
    # The first position is always among them, so that no product is over nothing.
    is_first = op.Equal(counting(op.Shape(following)), 0)
    places = op.Reshape(op.NonZero(op.Or(op.Not(op.Equal(following, IGNORED)), is_first)), [-1])
    labels = op.Unsqueeze(op.Gather(following, places), [1])
    counted, logits = as_float(op.Not(op.Equal(labels, IGNORED))), rows_of(output, places)

    log_p = op.LogSoftmax(logits, axis=1)
    log_p.producer().meta[UNGUARDED] = True
    surprises = -op.GatherElements(log_p, op.Max(labels, 0), axis=1) * counted
    correct, count = _sum(as_float(op.Equal(op.ArgMax(logits, axis=1), labels))), _sum(counted)
    prediction = Prediction("tokens", sizes[2], loss.kind, name, loss.target, is_dense=True)
    return Term(_sum(surprises), count, prediction, (surprises, given), correct, count)


def _focused(loss: Loss, cross_entropy: Value, doubt: Value) -> Value:
    """Lin et al. 2017. The floor keeps the gradient finite for a gamma below 1."""
    gamma = 2.0 if loss.gamma is None else loss.gamma
    return cross_entropy * op.Pow(op.Max(doubt, 1e-12), gamma) if gamma else cross_entropy


def _dice(loss: Loss, probabilities: Value, target: Value, axis: int | None) -> tuple[Value, Value]:
    """The soft Dice loss of each example and class.

    Where an example has no pixels, it is that of the batch.
    """
    pixels = [a for a in range(1, rank(probabilities)) if a != axis]
    both, sizes = (op.ReduceSum(x, pixels or [0]) for x in (probabilities * target, probabilities + target))
    smooth = loss.smooth or 1e-5
    misses = 1.0 - (2.0 * both + smooth) / (sizes + smooth)
    examples = count_of(probabilities, [0])
    return op.ReduceMean(misses, keepdims=0) * examples, examples


def _cox(loss: Loss, output: Value, name: str, feed: Feed) -> Term:
    """The negative log partial likelihood within a batch, with Breslow's rule for ties."""
    if any(size != 1 for size in seen_sizes(output)[1:]):
        raise Refusal(f"output {name} must have one value for each example, its risk, for the Cox loss")
    target = feed(Field(loss.target, "float32", (2,), True, survival=True))
    time, event = op.Slice(target, [0], [1], [1]), op.Slice(target, [1], [2], [1])
    risk = op.Reshape(output, [-1, 1])
    at_risk = op.GreaterOrEqual(op.Transpose(time, perm=[1, 0]), time)
    others = op.Where(at_risk, op.Transpose(risk, perm=[1, 0]), -1e30)
    total = _sum(event * (op.ReduceLogSumExp(others, [1]) - risk))
    return Term(
        total, count_of(output, [0]), Prediction("risk", 1, "cox", name, loss.target), (output, target)
    )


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
