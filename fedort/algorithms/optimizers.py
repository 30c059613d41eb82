"""The local optimizers, with PyTorch's formulas. They are traced like any algorithm."""

from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedort.algorithms.tracing.variables import Store
from fedort.algorithms.tracing.vector import Vector
from fedort.config.settings import LocalSettings
from fedort.core.errors import InputError, suggestion


def descend(
    local: LocalSettings,
    weights: Vector,
    gradient: Vector,
    step_size: Any,
    state: Store,
    where: Vector | None,
) -> Any:
    """The weights after one step. `step_size` is −lr."""

    def moved(name: str, value: Any) -> Any:
        state[name] = value if where is None else np.where(where, value, state[name])
        return value

    def moving_mean(name: str, value: Any, beta: float) -> Any:
        """Adam's moving mean, and the same mean of ones, which is its bias correction 1 − βᵗ."""
        return [
            moved(key, state[key] * beta + x * (1 - beta)) for key, x in ((name, value), (f"{name}/1", 1))
        ]

    rates, decay = _by_group(local, weights)
    step_size = rates * step_size
    if where is not None:
        gradient = np.where(where, gradient, 0)  # type: ignore[assignment]
    if local.clip_norm:
        gradient = gradient * np.minimum(local.clip_norm / (gradient.norm() + 1e-6), 1.0)
    if local.optimizer != "adamw":
        gradient = gradient + weights * decay

    if local.optimizer == "sgd":
        if local.momentum:
            velocity = moved("velocity", state["velocity"] * local.momentum + gradient)
            gradient = gradient + velocity * local.momentum if local.nesterov else velocity
        change = gradient * step_size
    else:  # Kingma and Ba 2015; Loshchilov and Hutter 2019
        m, m_share = moving_mean("mean", gradient, local.betas[0])
        v, v_share = moving_mean("square", gradient * gradient, local.betas[1])
        change = m / (np.sqrt(v) / np.sqrt(v_share) + local.eps) * (step_size / m_share)
        if local.optimizer == "adamw":
            change = change + weights * (step_size * decay)
    return weights + (change if where is None else np.where(where, change, 0))


def _by_group(local: LocalSettings, weights: Vector) -> tuple[Vector, Vector]:
    """Each weight's multiple of the learning rate, and its decay. A later group overrides an earlier one."""
    rates, decays = dict.fromkeys(weights, 1.0), dict.fromkeys(weights, local.decay)
    for group in local.groups:
        for glob in group.match:
            if not (names := [name for name in weights if name == glob or fnmatchcase(name, glob)]):
                raise InputError(
                    f"local.groups: {glob} matches no trained weight; {suggestion(glob, weights)}"
                )
            if (scale := group.scale(local.lr)) is not None:
                rates |= dict.fromkeys(names, scale)
            if group.weight_decay is not None:
                decays |= dict.fromkeys(names, group.weight_decay)
    return Vector(weights.shapes, rates), Vector(weights.shapes, decays)
