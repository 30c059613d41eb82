"""`TracedTensor`: a traced array. NumPy's functions and operators on it append nodes to a graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper

from fedort.algorithms.tracing.errors import TraceError, UnknownAttribute
from fedort.algorithms.tracing.recording import Recording
from fedort.core.arrays import Array
from fedort.core.errors import shape_text, suggestion
from fedort.graph.builder import Value, as_value, building_into, op

FLOAT, INTEGER, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # how each of NumPy's is traced; operators.py fills it

_METHODS = ("all", "any", "argmax", "argmin", "clip", "max", "mean", "min", "squeeze", "std", "sum", "var")
# NumPy's arrays lack these, so the same Python could not run eagerly.
_AS_FUNCTIONS = ("abs", "exp", "log", "sign", "sqrt", "square", "tanh")
_VECTORS_OWN = ("items", "keys", "values", "only", "without", "map")
_VIEWS = {np.reshape, np.ravel, np.transpose, np.squeeze, np.expand_dims, np.broadcast_to}
_VIEWS |= {np.ndarray.__getitem__}


class NeedsVector(BaseException):
    """Variables that were taken for numbers are used as vectors. It is no error: the tracer starts again."""


class TracedTensor(NDArrayOperatorsMixin):
    """An array whose values are not known yet.

    It carries one sample, or two that differ in the batch size and in every other free size. NumPy computes
    each result's samples, which gives its shape and type, and any error at the user's own line.

    `+=` changes it in place, as it does an array. Since it shares no memory, a view is refused wherever
    NumPy's would show a change.
    """

    fixed_as = ""  # what to call it, if it may not be changed
    _bases: tuple[tuple["TracedTensor", Value], ...] = ()  # those that it views, with their values then

    def __init__(
        self,
        recording: Recording,
        value: Value,
        samples: Sequence[Array],
        unset: frozenset[Any] = frozenset(),
    ) -> None:
        self.recording, self.value, self.samples = recording, value, samples
        self.unset = unset  # the variables behind it that are taken for numbers until more is known

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.samples[0].dtype

    @property
    def ndim(self) -> int:
        return self.samples[0].ndim

    @property
    def sizes(self) -> tuple[int | None, ...]:
        """The shape, with None for each size that may change from batch to batch."""
        seen = zip(*(sample.shape for sample in self.samples), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in seen)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape, in which a size that may change is itself traced."""

        def free(axis: int) -> TracedTensor:
            return record(lambda x: op.Gather(op.Shape(x), axis), lambda x: x.shape[axis], [self])

        return tuple(free(axis) if size is None else size for axis, size in enumerate(self.sizes))

    @property
    def size(self) -> Any:
        if None not in self.sizes:
            return self.samples[0].size
        return record(op.Size, np.size, [self])

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        return _apply(np.transpose, self, (axes[0] if len(axes) == 1 else axes) or None)

    def reshape(self, *shape: Any) -> Any:
        return _apply(np.reshape, self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> Any:
        return self.reshape(-1)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def copy(self) -> "TracedTensor":
        self.check_current()
        return TracedTensor(self.recording, self.value, self.samples, self.unset)

    def check_current(self) -> None:
        if any(base.value is not value for base, value in self._bases):
            raise TraceError("this reads a view of a tensor that has since changed in place; take its copy()")

    def astype(self, dtype: Any) -> "TracedTensor":
        wanted = traced_type(np.dtype(dtype))
        if wanted == self.dtype:
            return self.copy()
        return record(lambda x: x, lambda x: shaped_like(compact(x).astype(wanted), x), [self], [wanted])

    def dot(self, other: Any) -> Any:
        return other.dot(self) if hasattr(other, "without") else np.dot(self, other)

    def norm(self) -> Any:
        self._widen()
        raise UnknownAttribute("only a vector has norm(); for one tensor, write np.linalg.norm(x)")

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *arguments, **options: getattr(np, name)(self, *arguments, **options)
        if name in (*_AS_FUNCTIONS, *_VECTORS_OWN):
            self._widen()
        advice = f"write np.{name}(x)" if name in _AS_FUNCTIONS else suggestion(name, _METHODS)
        raise UnknownAttribute(f"a traced tensor has no {name}; {advice}")

    def __array_ufunc__(
        self, ufunc: Any, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> Any:
        if any(hasattr(type(x), "without") for x in operands):  # a vector, which takes over
            return NotImplemented
        if out and not isinstance(out[0], TracedTensor):
            raise TraceError("a NumPy array cannot take in a traced value; write x = x + y, and not x += y")
        if method != "__call__":
            raise TraceError(f"np.{ufunc.__name__}.{method} cannot be traced; use np.sum, np.max or the like")
        result = _apply(ufunc, *operands, **options)
        return out[0]._become(result) if out and out[0].ndim else result  # NumPy's numbers never change

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if any(hasattr(kind, "without") for kind in types):
            return NotImplemented
        return _apply(function, *arguments, **options)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            self._widen()
            raise TraceError(f"only a vector has tensors by name, and this is {describe(self)}")
        return _apply(np.ndarray.__getitem__, self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        if isinstance(key, str):
            self._widen()
        raise TraceError("part of a traced tensor cannot be assigned; write x = np.where(mask, new, x)")

    def __len__(self) -> int:
        if not self.ndim or self.sizes[0] is None:
            self._widen()
            advice = "write x.shape[0], and whole-array operations in place of a loop"
            raise TraceError(f"{describe(self)} has no fixed length; {advice}")
        return self.sizes[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __bool__(self) -> bool:
        advice = "write np.where(condition, a, b), np.minimum or np.maximum, and & or | for `and` or `or`"
        return bool(self._known(f"Python's if, while, min or max cannot test a traced value; {advice}"))

    def item(self) -> Any:
        return self._known(
            "a traced value is not a Python number. Compute with NumPy's functions, such as np.sqrt for "
            "math.sqrt; or to look at it, simulate with --eager"
        ).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        advice = (
            "pass it to NumPy's functions as it is, join several with np.stack, and index an array by it "
            "with np.take(array, x, axis=0)"
        )
        return np.asarray(self._known(f"a traced value cannot become a NumPy array; {advice}"), dtype)

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        return format(self.samples[0], spec) if self.recording.shows_values else f"<traced: {describe(self)}>"

    def _become(self, result: "TracedTensor") -> "TracedTensor":
        if what := self.fixed_as or "a view of another tensor" * bool(self._bases):
            raise TraceError(f"{what} cannot be changed in place; write x = x + y, and not x += y")
        if result.sizes != self.sizes or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TraceError(
                f"{describe(self)} of {self.dtype} cannot hold {describe(result)} of {result.dtype}; "
                "write x = x + y, and not x += y"
            )
        vars(self).update(vars(result.astype(self.dtype)))
        return self

    def _known(self, refusal: str) -> Array:
        if not self.recording.shows_values:
            raise TraceError(refusal)
        return self.samples[0]

    def _widen(self) -> None:
        if self.unset:
            raise NeedsVector(*self.unset)


def record(
    build: Callable[..., Value],
    compute: Callable[..., Any],
    operands: Sequence[Any],
    types: Sequence[np.dtype[Any] | None] | None = None,
) -> TracedTensor:
    """Trace one operation: `compute` gets samples, and `build` gets the operands in the graph, as `types`."""
    traced = [x for x in operands if isinstance(x, TracedTensor)]
    recording = max((x.recording for x in traced), key=lambda found: found.take_in is not None)
    samples = []
    for at in range(max(len(x.samples) for x in traced)):
        given = (x.samples[at % len(x.samples)] if isinstance(x, TracedTensor) else x for x in operands)
        with np.errstate(all="ignore"):
            sample = np.asarray(compute(*given))
            samples.append(sample.astype(traced_type(sample.dtype), copy=False))
    with building_into(recording.target):
        value = build(
            *map(lambda x, kind: value_in(recording, x, kind), operands, types or [None] * len(operands))
        )
    return TracedTensor(recording, value, samples, frozenset().union(*(x.unset for x in traced)))


def as_traced(recording: Recording, value: Value, samples: Sequence[Array]) -> TracedTensor:
    """A value of the graph as a tensor. One of another number type, such as a picture's bytes, is cast."""
    tensor = TracedTensor(recording, value, samples)
    return tensor.astype(tensor.dtype)


def value_in(recording: Recording, x: Any, dtype: np.dtype[Any] | None = None) -> Value:
    """A traced value or a constant, as a value of this graph. The builder must be writing into it."""
    if isinstance(x, TracedTensor) and not x.recording.is_open:
        raise TraceError(
            f"a value from {x.recording.name} is used after that has ended. Keep it in client.scratch, and "
            "not in an attribute or a global"
        )
    if isinstance(x, TracedTensor):
        x.check_current()
    if isinstance(x, TracedTensor) and x.recording is recording:
        value = x.value
    elif isinstance(x, TracedTensor) and x.recording.take_in:
        raise TraceError("this depends on the loss's own model, and a gradient cannot pass through it there")
    elif recording.take_in and isinstance(x, TracedTensor | np.ndarray | np.generic):
        value = recording.take_in(x.copy())  # arrays too, which in an eager run stand for traced values
    else:
        return as_value(np.asarray(x, type_of(x) if dtype is None else dtype))
    return value if dtype in (None, type_of(x)) else op.Cast(value, to=helper.np_dtype_to_tensor_dtype(dtype))


def traced_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of this kind are traced."""
    if dtype.kind not in "fiub":
        raise TraceError(f"only numbers can be traced, and not values of type {dtype}")
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, INTEGER)


def type_of(x: Any) -> np.dtype[Any]:
    return x.dtype if isinstance(x, TracedTensor) else traced_type(np.asarray(x).dtype)


def sizes_of(x: Any) -> tuple[int | None, ...]:
    return x.sizes if isinstance(x, TracedTensor) else np.shape(x)


def describe(x: Any) -> str:
    """A tensor's or an array's shape, in words."""
    return f"a tensor of shape {shape_text(sizes)}" if (sizes := sizes_of(x)) else "a number"


def placeholder(shape: tuple[int, ...]) -> Array:
    """A sample of ones that takes no memory."""
    return np.broadcast_to(np.float32(1), shape)


def compact(x: Any) -> Any:
    """An array without the repeats that broadcasting has made, so that a large model is quick to trace."""
    return (
        x[tuple(slice(None if step else 1) for step in x.strides)]
        if np.ndim(x) and hasattr(x, "strides")
        else x
    )


def shaped_like(result: Any, *operands: Any) -> Array:
    """A result that was computed from compact operands, at its full shape."""
    result = np.asarray(result)
    shape = np.broadcast_shapes(*map(np.shape, operands))
    return np.broadcast_to(result.astype(traced_type(result.dtype), copy=False), shape)


def read_only(x: Any, name: str) -> Any:
    """The same tensor or array, which refuses to be changed in place. Messages call it by this name."""
    if isinstance(x, TracedTensor):
        x = x.copy()
        x.fixed_as = name
    return np.broadcast_to(x, x.shape) if isinstance(x, np.ndarray) else x


def _apply(function: Any, *arguments: Any, **options: Any) -> Any:
    """Trace one of NumPy's functions. The result is never an operand itself, since either may change."""
    if function not in FUNCTIONS:
        raise TraceError(f"np.{function.__name__} cannot be traced; docs/algorithms.md lists those that can")
    if isinstance(result := FUNCTIONS[function](*arguments, **options), TracedTensor):
        result = result.copy()
        if function in _VIEWS and result.ndim:
            result._bases = (*arguments[0]._bases, (arguments[0], arguments[0].value))
    return result
