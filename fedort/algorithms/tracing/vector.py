"""`Vector`: a value for every trained weight, which is computed with as if it were one flat array."""

import operator
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fedort.algorithms.tracing.errors import TraceError, UnknownAttribute, UnknownName
from fedort.algorithms.tracing.tensor import FUNCTIONS, TracedTensor, describe, read_only, sizes_of
from fedort.core.errors import shape_text, suggestion

Shapes = Mapping[str, tuple[int, ...]]

ZERO, ONE = np.float32(0), np.float32(1)
_ELEMENT_WISE = ("abs", "clip", "exp", "log", "sign", "sqrt", "square", "tanh")
_REDUCING = {np.sum: "sum", np.mean: "mean", np.max: "max", np.min: "min", np.dot: "dot", np.vdot: "dot"}
_REDUCING |= {np.linalg.norm: "norm", np.any: "any", np.all: "all", np.copy: "copy"}
# For each function: the operand and its value that leave the other operand as it is.
_NEUTRAL: dict[Any, tuple[tuple[int, int], ...]] = {
    np.add: ((0, 0), (1, 0)),
    np.subtract: ((1, 0),),
    np.multiply: ((0, 1), (1, 1)),
    np.divide: ((1, 1),),
}


class Vector(NDArrayOperatorsMixin):
    """One tensor for each trained weight, by its name. They are traced, or in an eager run NumPy's arrays.

    A number may stand for a tensor that is full of it, so that masks and rates for each tensor cost nothing.
    Vectors share their leaves, which never change. A tensor taken by name is a copy that stands in for its
    leaf from then on, so that changing it in place changes this vector alone.
    """

    def __init__(self, shapes: Shapes, leaves: Mapping[str, Any], fixed_as: str = "") -> None:
        self.shapes, self._leaves = shapes, dict(leaves)
        self._fixed_as = fixed_as  # what to call it, if it may not be changed
        self._lent: dict[str, tuple[Any, Any]] = {}  # each tensor taken by name, and its leaf at full shape

    @classmethod
    def of(cls, shapes: Shapes, value: Any) -> "Vector":
        """A copy of a vector, or a vector that is full of a number."""
        if isinstance(value, Vector):
            return cls(shapes, value.leaves)
        if not isinstance(value, TracedTensor | np.ndarray | np.generic | int | float):
            raise TraceError(f"a vector or a number is needed here, and not {type(value).__name__}")
        if sizes_of(value):
            raise TraceError(
                f"a vector goes with vectors and numbers, and not with {describe(value)}; take one of its "
                f"tensors by name, as in vector[{next(iter(shapes))!r}]"
            )
        return cls(shapes, dict.fromkeys(shapes, value))

    @property
    def leaves(self) -> dict[str, Any]:
        """Each weight's tensor or number, as it is now."""
        changed = {name: now.copy() for name, (now, first) in self._lent.items() if differ(now, first)}
        return self._leaves | changed

    @property
    def size(self) -> int:
        """The number of values in all the tensors."""
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def norm(self) -> Any:
        """The Euclidean norm."""
        return np.sqrt(self.dot(self))

    def dot(self, other: Any) -> Any:
        """The inner product with another vector."""
        ours = self.leaves
        theirs, products = ours if other is self else Vector.of(self.shapes, other).leaves, []
        for name, shape in self.shapes.items():
            mine = expanded(ours[name], shape)
            yours = mine if theirs[name] is ours[name] else expanded(theirs[name], shape)
            products.append(np.vdot(mine, yours))
        return reduce(operator.add, products)

    def sum(self) -> Any:
        return self._reduce(np.sum, np.add)

    def mean(self) -> Any:
        return self.sum() / self.size

    def max(self) -> Any:
        return self._reduce(np.max, np.maximum)

    def min(self) -> Any:
        return self._reduce(np.min, np.minimum)

    def any(self) -> Any:
        return self._reduce(np.any, np.logical_or)

    def all(self) -> Any:
        return self._reduce(np.all, np.logical_and)

    def copy(self) -> "Vector":
        return Vector(self.shapes, self.leaves)

    def map(self, function: Callable[[Any], Any]) -> "Vector":
        """The vector of what the function makes of each tensor: one of the same shape, or a number."""
        result = self.copy()
        for name, tensor in self.copy().items():
            result[name] = function(tensor)
        return result

    def only(self, *patterns: str) -> "Vector":
        """The same with zeros, except in the tensors that these names or globs match."""
        chosen = self._matching(patterns)
        return Vector(self.shapes, {n: leaf if n in chosen else ZERO for n, leaf in self.leaves.items()})

    def without(self, *patterns: str) -> "Vector":
        """The same with zeros in the tensors that these names or globs match."""
        return Vector(self.shapes, self.leaves | dict.fromkeys(self._matching(patterns), ZERO))

    def keys(self) -> list[str]:
        return list(self.shapes)

    def values(self) -> list[Any]:
        return [self[name] for name in self.shapes]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self.shapes]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __getitem__(self, name: str) -> Any:
        if self._known(name) not in self._lent:
            whole = expanded(self._leaves[name], self.shapes[name])
            if self._fixed_as:
                return read_only(whole, self._fixed_as)
            self._lent[name] = whole.copy(), whole
        return self._lent[name][0]

    def __setitem__(self, name: str, value: Any) -> None:
        if self._fixed_as:
            raise TraceError(f"{self._fixed_as} cannot be changed; change its copy()")
        if isinstance(value, Vector) or not fits(value, shape := self.shapes[self._known(name)]):
            given = "a vector" if isinstance(value, Vector) else describe(value)
            raise TraceError(f"{name} has shape {shape_text(self.shapes[name])}, and this is {given}")
        if name not in self._lent or value is not self._lent[name][0]:
            self._lent.pop(name, None)
            is_traced = isinstance(value, TracedTensor)
            self._leaves[name] = value.copy() if is_traced else np.array(value) if shape else value

    def __getattr__(self, name: str) -> Any:
        if name in _ELEMENT_WISE:
            return lambda *arguments, **options: getattr(np, name)(self, *arguments, **options)
        known = [*_ELEMENT_WISE, *(own for own in vars(Vector) if not own.startswith("_"))]
        raise UnknownAttribute(f"a vector has no {name}; {suggestion(name, known)}")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None) -> Any:
        if ufunc is np.matmul:
            return Vector.of(self.shapes, operands[0]).dot(operands[1])
        return self._each(getattr(ufunc, method) if method != "__call__" else ufunc, operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in _REDUCING and not options:
            return getattr(Vector.of(self.shapes, arguments[0]), _REDUCING[function])(*arguments[1:])
        if function in (np.zeros_like, np.ones_like, np.full_like):
            return Vector.of(
                self.shapes, {np.zeros_like: ZERO, np.ones_like: ONE}.get(function, arguments[-1])
            )
        if function is np.clip:
            return FUNCTIONS[np.clip](*arguments, **options)
        if function in (np.where, np.round):
            return self._each(function, arguments)
        raise TraceError(f"np.{function.__name__} does not take a vector; apply it with vector.map(function)")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.concatenate([np.asarray(tensor, dtype).ravel() for tensor in self.values()])

    def __bool__(self) -> bool:
        raise TraceError("Python's if cannot test a whole vector; write np.where(condition, a, b)")

    def __repr__(self) -> str:
        return f"Vector({', '.join(f'{name}={leaf}' for name, leaf in self.leaves.items())})"

    def _each(self, function: Callable[..., Any], operands: Any) -> "Vector":
        vectors = [Vector.of(self.shapes, x).leaves for x in operands]
        made: dict[tuple[int, ...], Any] = {}  # numbers repeat from tensor to tensor, and so do their results
        leaves = {}
        for name in self.shapes:
            given = [vector[name] for vector in vectors]
            if (key := tuple(map(id, given))) not in made:
                made[key] = _folded(function, given)
            leaves[name] = made[key]
        return Vector(self.shapes, leaves)

    def _reduce(self, within: Callable[..., Any], between: Callable[..., Any]) -> Any:
        return reduce(between, (within(expanded(x, self.shapes[name])) for name, x in self.leaves.items()))

    def _known(self, name: str) -> str:
        if not isinstance(name, str):
            raise TraceError(f"a vector's tensors are found by name, as in vector[{next(iter(self))!r}]")
        if name not in self.shapes:
            raise UnknownName(f"no trained weight is named {name}; {suggestion(name, self.shapes)}")
        return name

    def _matching(self, patterns: tuple[str, ...]) -> set[str]:
        chosen = set()
        for pattern in patterns:
            chosen |= {name for name in self if fnmatchcase(name, pattern)} or {self._known(pattern)}
        return chosen


def fits(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether the value broadcasts to that shape."""
    sizes = sizes_of(value)
    return len(sizes) <= len(shape) and all(
        a in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)
    )


def expanded(value: Any, shape: tuple[int, ...]) -> Any:
    """The value at that shape. Python's numbers become float32."""
    value = np.float32(value) if isinstance(value, int | float) else value
    return value if sizes_of(value) == shape else np.broadcast_to(value, shape)


def differ(a: Any, b: Any) -> bool:
    """Whether two tensors, arrays or numbers may hold other values."""
    if isinstance(a, TracedTensor) or isinstance(b, TracedTensor):
        return getattr(a, "value", None) is not getattr(b, "value", None)
    return not np.array_equal(a, b)


def _folded(function: Callable[..., Any], operands: list[Any]) -> Any:
    """The function's result, without any work for adding zero, or for multiplying by zero or one."""
    known = [None if isinstance(x, TracedTensor) or np.ndim(x) else x for x in operands]
    is_float = [np.dtype(getattr(x, "dtype", type(x))).kind == "f" for x in operands]
    if function is np.where and known[0] is not None:
        return operands[1 if known[0] else 2]
    if function is np.multiply and 0 in known:
        return ZERO
    for at, neutral in _NEUTRAL.get(function, ()):
        if known[at] == neutral and is_float[1 - at]:
            return operands[1 - at]
    return function(*operands)
