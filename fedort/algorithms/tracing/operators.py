"""The NumPy functions that can be traced, each as ONNX operators or in terms of the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fedort.algorithms.tracing.errors import TraceError
from fedort.algorithms.tracing.tensor import (
    BOOL,
    FLOAT,
    FUNCTIONS,
    INTEGER,
    TracedTensor,
    compact,
    describe,
    record,
    shaped_like,
    sizes_of,
    type_of,
)
from fedort.graph.builder import Value, op
from fedort.rounds.program import SAME_SHAPES

_FAR = 2**62  # past the end of any axis
_ARITHMETIC = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.negative: "Neg", np.positive: "Identity",
    np.absolute: "Abs", np.sign: "Sign", np.maximum: "Max", np.minimum: "Min",
}  # fmt: skip
_ON_FLOATS = {
    np.divide: "Div", np.reciprocal: "Reciprocal", np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log",
    np.tanh: "Tanh", np.sin: "Sin", np.cos: "Cos", np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round",
    np.isnan: "IsNaN", np.isinf: "IsInf",
}  # fmt: skip
_COMPARISONS = {
    np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater", np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
}  # fmt: skip
_LOGICAL = {
    np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not",
    np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not",
}  # fmt: skip
_REDUCTIONS = {np.sum: "ReduceSum", np.mean: "ReduceMean", np.max: "ReduceMax", np.min: "ReduceMin"}


def traces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _number_type(operands: Sequence[Any]) -> np.dtype[Any]:
    return FLOAT if any(type_of(x) == FLOAT for x in operands) else INTEGER


def _broadcasting(
    function: Any, build: Callable[..., Value], operands: Sequence[Any], types: Any
) -> TracedTensor:
    def compute(*samples: Any) -> Any:
        try:
            np.broadcast_shapes(*map(np.shape, samples))
        except ValueError:
            raise TraceError(
                f"{' and '.join(map(describe, operands))} do not broadcast together; add an axis with "
                "x[:, None], or reduce with keepdims=True"
            ) from None
        return shaped_like(function(*map(compact, samples)), *samples)

    return record(build, compute, operands, types)


def _element_wise(function: Any, op_type: str, dtype: np.dtype[Any] | None, *operands: Any) -> TracedTensor:
    """One operator on operands of that type. Without one, whole numbers stay whole."""
    dtype = _number_type(operands) if dtype is None else dtype
    if function in _ARITHMETIC and all(type_of(x) == BOOL for x in operands):  # NumPy's True + True is True
        return _element_wise(function, op_type, INTEGER, *(x * 1 for x in operands)).astype(bool)

    def typed(*samples: Any) -> Any:
        return function(*(np.asarray(sample, dtype) for sample in samples))

    is_whole_sum = op_type == "Add" and sizes_of(operands[0]) == sizes_of(operands[1])
    build = partial(op, op_type, doc_string=SAME_SHAPES if is_whole_sum else None)
    return _broadcasting(typed, build, operands, [dtype] * len(operands))


for _table, _type in (_ARITHMETIC, None), (_ON_FLOATS, FLOAT), (_COMPARISONS, None), (_LOGICAL, BOOL):
    FUNCTIONS.update({f: partial(_element_wise, f, name, _type) for f, name in _table.items()})

FUNCTIONS.update(
    {
        np.square: lambda x: x * x,
        np.fabs: np.absolute,
        np.not_equal: lambda a, b: ~(a == b),
        np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
        np.log1p: lambda x: _near_zero(x, (1, -1 / 2, 1 / 3, -1 / 4), np.log(x + 1.0)),
        np.expm1: lambda x: _near_zero(x, (1, 1 / 2, 1 / 6, 1 / 24), np.exp(x) - 1.0),
        np.log2: lambda x: np.log(x) * 1.4426950408889634,
        np.floor_divide: lambda a, b: np.floor(a / b).astype(_number_type([a, b])),
        np.remainder: lambda a, b: a - a // b * b,
        np.round: np.rint,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x: x.size,
        np.ravel: lambda x: x.ravel(),
        np.copy: lambda x: x,
        np.any: lambda x, *more, **options: np.max(x.astype(bool) * 1.0, *more, **options) > 0,
        np.all: lambda x, *more, **options: np.min(x.astype(bool) * 1.0, *more, **options) > 0,
        np.std: lambda *arguments, **options: np.sqrt(np.var(*arguments, **options)),
        np.zeros_like: lambda x: np.full_like(x, 0),
        np.ones_like: lambda x: np.full_like(x, 1),
        np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
        np.stack: lambda xs, axis=0: np.concatenate([np.expand_dims(x, axis) for x in xs], axis),
    }
)


def _near_zero(x: Any, series: Sequence[float], elsewhere: Any) -> Any:
    """A function by its power series near zero, where adding one would round x away."""
    is_small = abs(x) < 0.04
    small = np.where(is_small, x, 0.0)  # so that a large x overflows neither the series nor its gradient
    total: Any = 0.0
    for coefficient in reversed(series):
        total = (total + coefficient) * small
    return np.where(is_small, total, elsewhere)


@traces(np.power)
def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (1, 2):
        return base * base if exponent == 2 else base
    return _element_wise(np.power, "Pow", FLOAT, base, exponent)


@traces(np.logaddexp)
def _logaddexp(a: Any, b: Any) -> Any:
    def build(a: Value, b: Value) -> Value:
        is_first = op.Greater(a, b)  # Max and Min would each pass a tie's gradient to one side
        high, low = op.Where(is_first, a, b), op.Where(is_first, b, a)
        return op.Add(high, op.Softplus(op.Sub(low, high)))

    return _broadcasting(np.logaddexp, build, [a, b], [FLOAT] * 2)


@traces(np.where)
def _where(condition: Any, a: Any, b: Any) -> Any:
    dtype = _number_type([a, b])

    def typed(condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b).astype(dtype)

    chosen = _broadcasting(typed, op.Where, [condition, a, b], [BOOL, dtype, dtype])
    return chosen.astype(bool) if type_of(a) == type_of(b) == BOOL else chosen


@traces(np.clip)
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, function in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        x = x if bound is None else function(x, bound)
    return x


def _axes(x: TracedTensor, axis: Any) -> list[int]:
    return list(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim))


def _reduction(
    function: Any, op_type: str, x: TracedTensor, axis: Any = None, *, keepdims: bool = False
) -> TracedTensor:
    x = x.astype(FLOAT) if op_type in ("ReduceMean", "ReduceL2") or x.dtype == BOOL else x
    if not (axes := _axes(x, axis)):
        return abs(x) if op_type == "ReduceL2" else x
    return record(
        lambda value: op(op_type, value, axes, keepdims=int(keepdims)),
        lambda sample: function(sample, tuple(axes), keepdims=keepdims),
        [x],
    )


FUNCTIONS.update({function: partial(_reduction, function, name) for function, name in _REDUCTIONS.items()})


@traces(np.linalg.norm)
def _norm(x: TracedTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    def euclidean(sample: Any, axes: Any, keepdims: bool) -> Any:
        return np.sqrt(np.sum(shaped_like(compact(sample) ** 2, sample), axes, keepdims=keepdims))

    is_along_one_axis = len(_axes(x, axis)) == 1
    if ord in (None, "fro") or (ord == 2 and is_along_one_axis):
        return _reduction(euclidean, "ReduceL2", x, axis, keepdims=keepdims)
    if ord in (1, np.inf) and is_along_one_axis:
        return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)
    raise TraceError(f"np.linalg.norm is traced with no ord, or along one axis with 1, 2 or inf; not {ord}")


@traces(np.var)
def _variance(x: TracedTensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.mean(np.square(x - np.mean(x, axis, keepdims=True)), axis, keepdims=keepdims)


def _place(function: Any, op_type: str, x: TracedTensor, axis: int | None = None) -> TracedTensor:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    return record(partial(op, op_type, axis=axis, keepdims=0), partial(function, axis=axis), [x], [FLOAT])


FUNCTIONS.update({f: partial(_place, f, name) for f, name in ((np.argmax, "ArgMax"), (np.argmin, "ArgMin"))})


@traces(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    if a is not b:
        return np.sum(np.ravel(a) * np.ravel(b))

    def compute(sample: Any) -> Any:
        return np.sum(shaped_like(compact(sample) ** 2, sample))

    return record(partial(op.ReduceSumSquare, keepdims=0), compute, [a.astype(FLOAT)])


@traces(np.matmul)
def _matmul(a: Any, b: Any) -> TracedTensor:
    def compute(*samples: Any) -> Any:
        try:
            return np.matmul(*samples, dtype=FLOAT, casting="unsafe")
        except ValueError:
            raise TraceError(f"@ cannot multiply {describe(a)} by {describe(b)}; is a .T missing?") from None

    return record(op.MatMul, compute, [a, b], [FLOAT] * 2)


@traces(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if len(sizes_of(b)) > 2:
        raise TraceError("np.dot is traced for up to two axes; write a @ b")
    return a @ b if sizes_of(a) and sizes_of(b) else a * b


@traces(np.transpose)
def _transpose(x: TracedTensor, axes: Any = None) -> TracedTensor:
    order = _axes(x, axes)[:: -1 if axes is None else 1]
    return record(partial(op.Transpose, perm=order), partial(np.transpose, axes=order), [x]) if order else x


def _with_shape(function: Any, op_type: str, x: Any, shape: Any) -> TracedTensor:
    """An operator that takes a shape, any of whose sizes may be traced."""
    sizes = list(shape) if isinstance(shape, tuple | list) else [shape]

    def build(value: Value, *given: Value) -> Value:
        joined = op.Concat(*(op.Reshape(size, [1]) for size in given), axis=0) if given else []
        return op(op_type, value, joined)

    types = [None, *[INTEGER] * len(sizes)]
    return record(build, lambda sample, *given: function(sample, [int(n) for n in given]), [x, *sizes], types)


FUNCTIONS[np.reshape] = partial(_with_shape, np.reshape, "Reshape")
FUNCTIONS[np.broadcast_to] = partial(_with_shape, np.broadcast_to, "Expand")


@traces(np.full_like)
def _full_like(x: TracedTensor, fill: Any) -> TracedTensor:
    def build(value: Value, filling: Value) -> Value:
        return op.Expand(filling, op.Shape(value))

    return _broadcasting(lambda _, fill: np.asarray(fill, x.dtype), build, [x, fill], [None, x.dtype])


@traces(np.expand_dims)
def _expand_dims(x: TracedTensor, axis: int) -> TracedTensor:
    return record(lambda value: op.Unsqueeze(value, [axis]), partial(np.expand_dims, axis=axis), [x])


@traces(np.squeeze)
def _squeeze(x: TracedTensor, axis: Any = None) -> TracedTensor:
    axes = [at for at, size in enumerate(x.sizes) if size == 1] if axis is None else _axes(x, axis)
    return (
        record(lambda value: op.Squeeze(value, axes), lambda s: np.squeeze(s, tuple(axes)), [x])
        if axes
        else x
    )


@traces(np.concatenate)
def _concatenate(parts: Sequence[Any], axis: int = 0) -> TracedTensor:
    dtype = _number_type(parts)
    compute = partial(np.concatenate, axis=axis, dtype=dtype)
    return record(
        partial(op.Concat, axis=axis), lambda *samples: compute(samples), parts, [dtype] * len(parts)
    )


def _gather(function: Any, op_type: str, x: Any, places: Any, axis: int = 0) -> TracedTensor:
    if type_of(places) != INTEGER:
        raise TraceError("only whole numbers can index a traced tensor; select with np.where(mask, x, 0)")

    def compute(sample: Any, at: Any) -> Any:
        # A traced index has a made-up sample, which need not be in range.
        return function(sample, at % np.shape(sample)[axis] if isinstance(places, TracedTensor) else at, axis)

    return record(partial(op, op_type, axis=axis), compute, [x, places], [None, INTEGER])


FUNCTIONS[np.take_along_axis] = partial(_gather, np.take_along_axis, "GatherElements")


@traces(np.take)
def _take(x: Any, places: Any, axis: int | None = None) -> TracedTensor:
    return _gather(np.take, "Gather", np.ravel(x) if axis is None else x, places, axis or 0)


@traces(np.ndarray.__getitem__)
def _index(x: TracedTensor, key: Any) -> TracedTensor:
    """Indexing by numbers, slices, None, an ellipsis, and one array of whole numbers."""
    keys = list(key) if isinstance(key, tuple) else [key]
    picks = [k for k in keys if not (k is None or k is ... or isinstance(k, slice))]
    if len(picks) > 1 and any(map(sizes_of, picks)):
        raise TraceError("an array can index only one axis of a traced tensor; write np.take_along_axis")
    if (left := x.ndim - sum(k is not None and k is not ... for k in keys)) < 0:
        advice = "; if it is not set yet, read it with get(name, np.zeros(shape))" * bool(x.unset)
        raise TraceError(f"there are too many indices for {describe(x)}{advice}")
    axis = 0
    for k in keys:
        rank = x.ndim
        if k is None:
            x = _expand_dims(x, axis)
        elif isinstance(k, slice):
            x = _slice(x, k, axis)
        elif k is not ...:
            x = _take(x, k, axis)
        axis += left if k is ... else x.ndim - rank + (k is not None)
    return x


def _slice(x: TracedTensor, key: slice, axis: int) -> TracedTensor:
    if any(isinstance(bound, TracedTensor) for bound in (key.start, key.stop, key.step)):
        raise TraceError("a slice's bounds cannot be traced; multiply by a mask")
    if key == slice(None):
        return x
    step = key.step or 1
    start = (0 if step > 0 else -1) if key.start is None else key.start
    stop = _FAR * np.sign(step) if key.stop is None else key.stop
    return record(
        lambda value: op.Slice(value, [start], [stop], [axis], [step]),
        lambda sample: sample[(slice(None),) * axis + (key,)],
        [x],
    )
