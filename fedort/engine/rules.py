"""Local optimizers as graph fragments, with PyTorch's formulas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from fedort.config.settings import LocalSettings
from fedort.core.manifest import Parameter
from fedort.engine.fragment import Fragment
from fedort.rounds.local_rules import ControlVariates, LocalRule, Proximal

STEP_SIZE = "fedort/rule/step_size"  # negative
_SHRINK = "fedort/rule/shrink"
_CORRECTION = "fedort/rule/correction"


class Rule(Protocol):
    @property
    def is_plain(self) -> bool:
        """Whether the change is just STEP_SIZE times the gradient."""
        ...

    def change(self, f: Fragment, weight: Parameter, gradient: str) -> str:
        """Add the nodes that compute what one step adds to a weight."""
        ...

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        """The fragment's scalar inputs for a step, counted from 1."""
        ...


@dataclass(frozen=True)
class Sgd:
    """g += λw;  v = μv + g;  w −= lr·v"""

    momentum: float
    weight_decay: float

    @property
    def is_plain(self) -> bool:
        return not self.momentum and not self.weight_decay

    def change(self, f: Fragment, weight: Parameter, gradient: str) -> str:
        if self.weight_decay:
            gradient = f.op("Add", gradient, f.op("Mul", weight.name, self.weight_decay))
        if self.momentum:
            velocity = f.state(weight.shape)
            gradient = f.store(velocity, f.op("Add", f.op("Mul", velocity, self.momentum), gradient))
        return f.op("Mul", gradient, f.scalar(STEP_SIZE))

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

    def change(self, f: Fragment, weight: Parameter, gradient: str) -> str:
        def moving_mean(value: str, beta: float) -> str:
            mean = f.state(weight.shape)
            return f.store(mean, f.op("Add", f.op("Mul", mean, beta), f.op("Mul", value, 1 - beta)))

        first = moving_mean(gradient, self.betas[0])
        second = moving_mean(f.op("Mul", gradient, gradient), self.betas[1])
        spread = f.op("Add", f.op("Div", f.op("Sqrt", second), f.scalar(_CORRECTION)), self.eps)
        step = f.op("Mul", f.op("Div", first, spread), f.scalar(STEP_SIZE))
        return f.op("Add", step, f.op("Mul", weight.name, f.scalar(_SHRINK))) if self.weight_decay else step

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

    def change(self, f: Fragment, weight: Parameter, gradient: str) -> str:
        if weight.name in self.names:
            gradient = f.op(
                "Add", gradient, f.op("Mul", f.op("Sub", weight.name, f.reference(weight)), self.mu)
            )
        return self.inner.change(f, weight, gradient)

    def scalars(self, lr: float, step: int) -> dict[str, float]:
        return self.inner.scalars(lr, step)


@dataclass(frozen=True)
class Scaffold:
    """SCAFFOLD: after each step of SGD, w −= lr·reference. Inside the momentum, it would diverge."""

    inner: Rule
    names: frozenset[str]
    is_plain = False

    def change(self, f: Fragment, weight: Parameter, gradient: str) -> str:
        change = self.inner.change(f, weight, gradient)
        if weight.name not in self.names:
            return change
        return f.op("Add", change, f.op("Mul", f.reference(weight), f.scalar(STEP_SIZE)))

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
