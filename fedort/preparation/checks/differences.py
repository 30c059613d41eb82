"""Compare gradients with finite differences."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from fedort.core.arrays import Array

_TOLERANCE = 0.03
_ONE_SIDED = 0.01
_CHANGE = 1e-3  # of the function's value, aimed for by the first step
_STEP_FACTORS = (1, 1 / 4, 4, 1 / 16, 1 / 64)


def noise(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.asarray(random.random(shape, np.float32) * 2 - 1)


def norm(array: Array) -> float:
    return float(np.sqrt(np.square(array).sum(dtype=np.float64)))


def dot(a: Array, b: Array) -> float:
    return float((a * b).sum(dtype=np.float64))


def typical_size(array: Array) -> float:
    """An element's magnitude, with a floor for tensors that start at zero."""
    return max(norm(array) / float(np.sqrt(array.size)), 0.02)


def _first_step(
    x: Array, gradient: Array, value: float, rounding: float, attempt: int
) -> tuple[Array, float]:
    """A direction, which is the gradient's plus a random one, and how far to go along it."""
    scatter, steepness = noise(np.random.default_rng(attempt), x.shape), norm(gradient)
    direction = scatter * (0.7 / norm(scatter)) + (gradient / steepness if steepness else 0)
    longest = 0.1 * typical_size(x) * x.size**0.5
    return direction, min(max(_CHANGE * abs(value), 300 * rounding) / max(steepness, 1e-30), longest)


def all_agree(
    function: Callable[[dict[str, Array]], float],
    points: Mapping[str, tuple[Array, Array]],
    value: float,
    rounding: float,
) -> bool:
    """Whether a function changes as predicted when several tensors, each with its gradient, move at once.

    The whole change may be off only by what `agrees` allows one of them, so none can hide among the rest.
    """
    above, below, predicted = {}, {}, []
    for name, (x, gradient) in points.items():
        direction, length = _first_step(x, gradient, value, rounding, 0)
        step = direction * np.float32(length / 4)
        above[name], below[name] = np.asarray(x + step), np.asarray(x - step)
        predicted.append(dot(gradient, above[name] - below[name]))
    error = function(above) - function(below) - sum(predicted)
    return abs(error) <= _TOLERANCE * min(map(abs, predicted)) + rounding


def agrees(
    change: Callable[[Array], float], x: Array, gradient: Array, value: float, rounding: float, attempt: int
) -> bool:
    """Whether a function changes as its gradient predicts, along that gradient plus a random vector.

    Rounding spoils short steps and ReLU's kinks spoil long ones, but a wrong gradient spoils them all.
    `change` gives its difference from its value at x. `value` is its size, and `rounding` its error.
    """
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        return False
    direction, first = _first_step(x, gradient, value, rounding, attempt)
    for factor in _STEP_FACTORS:
        step = direction * np.float32(first * factor)
        above, below = np.asarray(x + step), np.asarray(x - step)
        predicted = dot(gradient, above - below)
        if factor < 1 / 4 and _TOLERANCE * abs(predicted) < rounding:  # it could only agree by chance
            break
        rise = change(above)
        # One side halves the work. Curvature could hide an error there, so it gets one try, and a strict one.
        if (attempt, factor) == (0, 1) and math.isclose(rise, dot(gradient, above - x), rel_tol=_ONE_SIDED):
            return True
        measured = rise - change(below)
        # The allowance for rounding shrinks with the step, or a short enough one would excuse anything.
        if abs(measured - predicted) <= _TOLERANCE * abs(predicted) + 4 * rounding * min(factor, 1):
            return True
    return False
