"""Local optimizers as graph fragments, with PyTorch's formulas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from fedort.config.settings import LocalSettings
from fedort.core.manifest import Parameter
from fedort.engine.fragment import Fragment
from fedort.graph.builder import Value, op
from fedort.graph.proto import Symbol
from fedort.rounds.local_rules import ControlVariates, LocalRule, Proximal

STEP_SIZE = "fedort/rule/step_size"  # negative
_SHRINK = "fedort/rule/shrink"
_CORRECTION = "fedort/rule/correction"


class Rule(Protocol):
    """A local optimizer, which builds the nodes that turn a gradient into a change of its weight."""

    @property
    def is_plain(self) -> bool:
        """Whether the change is just STEP_SIZE times the gradient."""
        ...

    def change(self, f: Fragment, weight: Parameter, gradient: Value) -> Value:
        """Add the nodes that compute what one step adds to a weight."""
        ...

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        """The fragment's scalar inputs for a step, counted from 1."""
        ...


@dataclass(frozen=True)
class Sgd:
    """SGD with momentum and weight decay:  g += λw;  v = μv + g;  w −= lr·v"""

    momentum: float
    weight_decay: float

    @property
    def is_plain(self) -> bool:
        return not self.momentum and not self.weight_decay

    def change(self, f: Fragment, weight: Parameter, gradient: Value) -> Value:
        if self.weight_decay:
            gradient += Symbol(weight.name) * self.weight_decay
        if self.momentum:
            velocity = f.state(weight.shape)
            gradient = f.store(velocity, velocity * self.momentum + gradient)
        return gradient * f.scalar(STEP_SIZE)

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        return {STEP_SIZE: -lr}


@dataclass(frozen=True)
class AdamW:
    """Loshchilov and Hutter 2019:  w −= lr·(λw + m̂ / (√v̂ + ε))"""

    betas: tuple[float, float]
    eps: float
    weight_decay: float

    @property
    def is_plain(self) -> bool:
        return False

    def change(self, f: Fragment, weight: Parameter, gradient: Value) -> Value:
        def moving_mean(value: Value, beta: float) -> Value:
            mean = f.state(weight.shape)
            return f.store(mean, mean * beta + value * (1 - beta))

        first, second = moving_mean(gradient, self.betas[0]), moving_mean(gradient * gradient, self.betas[1])
        step = first / (op.Sqrt(second) / f.scalar(_CORRECTION) + self.eps) * f.scalar(STEP_SIZE)
        return step + Symbol(weight.name) * f.scalar(_SHRINK) if self.weight_decay else step

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        return {
            STEP_SIZE: -lr / (1 - self.betas[0] ** step),
            _CORRECTION: math.sqrt(1 - self.betas[1] ** step),
            _SHRINK: -lr * self.weight_decay,
        }


@dataclass(frozen=True)
class FedProx:
    """FedProx: the gradient of each weight in `names` gains μ(w − reference)."""

    inner: Rule
    names: frozenset[str]
    mu: float
    is_plain = False

    def change(self, f: Fragment, weight: Parameter, gradient: Value) -> Value:
        if weight.name in self.names:
            gradient += (Symbol(weight.name) - f.reference(weight)) * self.mu
        return self.inner.change(f, weight, gradient)

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        return self.inner.scalars(lr, step)


@dataclass(frozen=True)
class Scaffold:
    """SCAFFOLD: after each step of SGD, w −= lr·reference. Inside the momentum, it would diverge."""

    inner: Rule
    names: frozenset[str]
    is_plain = False

    def change(self, f: Fragment, weight: Parameter, gradient: Value) -> Value:
        change = self.inner.change(f, weight, gradient)
        return change + f.reference(weight) * f.scalar(STEP_SIZE) if weight.name in self.names else change

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        return self.inner.scalars(lr, step)


def make_rule(local: LocalSettings, correction: LocalRule | None = None, shared: Iterable[str] = ()) -> Rule:
    """The optimizer, with a strategy's correction of the `shared` weights."""
    adaptive = local.optimizer == "adamw"
    rule = AdamW(local.betas, local.eps, local.decay) if adaptive else Sgd(local.momentum, local.decay)
    match correction:
        case Proximal(mu=mu) if mu:
            return FedProx(rule, frozenset(shared), mu)
        case ControlVariates():
            return Scaffold(rule, frozenset(shared))
    return rule
