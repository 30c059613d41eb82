"""Server rules turn a round's mean change Δ̄ into the step that the global weights take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.manifest import Manifest
from fedort.rounds.messages import State


@dataclass(frozen=True)
class Aggregate:
    """A round's aggregated change, as a server rule gets it. The vectors hold shared, trainable values."""

    round: int
    weights: Array  # before the step, read-only
    delta: Array  # Δ̄, in float64
    sent: Mapping[str, Any] = field(default_factory=dict)  # the mean of each value that the algorithm sends
    clients: int = 1  # in the mean. Under differential privacy, the number that the sum is divided by
    population: int | None = None  # data.clients, without those that never train
    manifest: Manifest | None = None  # whose `split` gives a vector's tensors by name

    @property
    def participation(self) -> float:
        """The cohort's share of the population."""
        if not self.population:
            raise InputError("the server rule needs the number of all clients; set data.clients")
        return self.clients / self.population


class ServerRule(Protocol):
    """A server optimizer."""

    def step(self, aggregate: Aggregate, state: State) -> Array:
        """Return what to add to the weights. Arrays put in `state` are committed, and come back."""
        ...


@checked
@dataclass(frozen=True, kw_only=True)
class ServerSgd:
    """Server SGD, as in FedAvg: w += ηΔ̄"""

    lr: float = 1.0

    def step(self, aggregate: Aggregate, state: State) -> Array:
        return aggregate.delta if self.lr == 1 else self.lr * aggregate.delta


@checked
@dataclass(frozen=True, kw_only=True)
class ServerMomentum:
    """FedAvgM: v = momentum·v + Δ̄;  w += ηv.  Hsu et al. 2019."""

    lr: float = 1.0
    momentum: float = 0.9

    def step(self, aggregate: Aggregate, state: State) -> Array:
        state["v"] = self.momentum * state.get("v", 0) + aggregate.delta
        return self.lr * state["v"]


@checked
@dataclass(frozen=True, kw_only=True)
class ServerAdam:
    """FedAdam: m = β₁m + (1 − β₁)Δ̄;  v = β₂v + (1 − β₂)Δ̄²;  w += ηm / (√v + τ)

    Reddi et al. 2021, Algorithm 2: no bias correction, and v starts at τ².
    """

    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def step(self, aggregate: Aggregate, state: State) -> Array:
        state["m"] = self.beta1 * state.get("m", 0) + (1 - self.beta1) * aggregate.delta
        state["v"] = self._second_moment(state.get("v", self.tau**2), np.square(aggregate.delta))
        step: Array = self.lr * state["m"] / (np.sqrt(state["v"]) + self.tau)
        return step

    def _second_moment(self, v: Array | float, square: Array) -> Array:
        return self.beta2 * v + (1 - self.beta2) * square


class ServerYogi(ServerAdam):
    """FedYogi: as FedAdam, with v −= (1 − β₂)Δ̄²·sign(v − Δ̄²)"""

    def _second_moment(self, v: Array | float, square: Array) -> Array:
        return np.asarray(v - (1 - self.beta2) * square * np.sign(v - square))


class ServerAdagrad(ServerAdam):
    """FedAdagrad: as FedAdam, with v += Δ̄²"""

    def _second_moment(self, v: Array | float, square: Array) -> Array:
        return v + square
