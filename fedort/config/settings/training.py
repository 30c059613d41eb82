"""The [round], [local] and [stopping] tables."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from fedort.config.settings.base import (
    REQUIRED,
    Amount,
    Choice,
    Count,
    Fraction,
    Names,
    Number,
    Positive,
    Proportion,
    Section,
    Whole,
)

# Two numbers are a range, from which each client draws in each round. tuple[Count, Count] crashes msgspec.
Span = Count | tuple[Count, ...]


class RoundSettings(Section, frozen=True, kw_only=True):
    """A round's cohort size, quorum and deadline."""

    clients: Count | None = None
    min_clients: Count | None = None
    over_select: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    deadline: Positive | None = None

    def __post_init__(self) -> None:
        if self.over_select < 1:
            raise ValueError("over_select multiplies the cohort, so it is at least 1: 1.3 invites 30% more")


class LrSchedule(Choice, frozen=True, kw_only=True):
    """How a learning rate changes from round to round."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "constant": {},
        "cosine": {"final": 0.0, "rounds": None},
        "linear": {"final": 0.0, "rounds": None},
        "exponential": {"factor": REQUIRED},
        "step": {"factor": 0.1, "every": REQUIRED},
    }

    kind: str = "constant"
    warmup: Whole = 0
    final: Proportion | None = None
    rounds: Count | None = None
    factor: Annotated[float, Meta(gt=0, le=1)] | None = None
    every: Count | None = None

    def at(self, round_number: int) -> float:
        """What a resolved schedule multiplies the learning rate by. Rounds count from 1."""
        done = round_number - 1 - self.warmup
        if done < 0:
            return round_number / self.warmup
        if self.factor is not None:
            return self.factor ** (done // (self.every or 1))
        if self.final is None or self.rounds is None:
            return 1.0
        # Past its end, a schedule keeps its last rate, so that an extended run still learns.
        span = max(1, self.rounds - self.warmup)
        progress = min(done, span - 1) / span
        left = (1 + math.cos(math.pi * progress)) / 2 if self.kind == "cosine" else 1 - progress
        return self.final + (1 - self.final) * left


class ParameterGroup(Section, frozen=True, kw_only=True, omit_defaults=True):
    """Weights that have a learning rate or a decay of their own."""

    match: Names
    lr: Amount | None = None
    lr_scale: Amount | None = None
    weight_decay: Amount | None = None

    def __post_init__(self) -> None:
        if self.lr is not None and self.lr_scale is not None:
            raise ValueError("give lr or lr_scale, not both")
        if (self.lr, self.lr_scale, self.weight_decay) == (None, None, None):
            raise ValueError("a group needs lr, lr_scale or weight_decay")

    def scale(self, lr: float) -> float | None:
        """Its rate as a multiple of `local.lr`, if it has one."""
        return self.lr / lr if self.lr else self.lr_scale if self.lr is None else 0.0


class Length(Section, frozen=True, kw_only=True, omit_defaults=True):
    """How long a client trains in a round."""

    epochs: Span | None = None
    steps: Span | None = None

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if isinstance(span := self.epochs or self.steps, tuple) and (len(span) != 2 or span[0] > span[1]):
            raise ValueError("a range is its least number and its greatest, as in [1, 5]")


class LocalSettings(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A client's local training in one round: its length, batches and optimizer."""

    epochs: Span | None = None
    steps: Span | None = None
    batch_size: Count = 32
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Amount = 0.01
    momentum: Fraction = 0.0
    weight_decay: Amount | None = None
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    schedule: LrSchedule | None = None
    nesterov: bool = False
    clip_norm: Positive | None = None
    groups: tuple[ParameterGroup, ...] = ()
    clients: dict[str, Length] | None = None  # by id, for those that train longer or shorter
    micro_batch_size: Count | None = None  # a batch's gradient is accumulated over pieces of this size

    def __post_init__(self) -> None:
        Length(epochs=self.epochs, steps=self.steps)  # which checks them
        if self.optimizer != "sgd" and self.momentum:
            raise ValueError(f"momentum belongs to sgd; {self.optimizer} takes betas")
        if self.optimizer == "sgd" and (self.betas, self.eps) != ((0.9, 0.999), 1e-8):
            raise ValueError("betas and eps belong to adamw and adam")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov is a form of sgd's momentum, so it needs a momentum above 0")
        if not self.lr and any(group.lr for group in self.groups):
            raise ValueError(
                "a group's lr follows local.lr, which is 0; to train only some weights, set model.train"
            )

    @property
    def decay(self) -> float:
        """The weight decay, which defaults as in PyTorch."""
        if self.weight_decay is not None:
            return self.weight_decay
        return 0.01 if self.optimizer == "adamw" else 0.0

    def relative(self) -> Self:
        """The same with each group's rate as a multiple, so that it follows when `lr` is changed."""
        return replace(
            self, groups=tuple(replace(g, lr=None, lr_scale=g.scale(self.lr)) for g in self.groups)
        )

    def as_optimizer(self) -> Self:
        """Only the settings that decide the graph of a step."""
        return replace(
            self.relative(), lr=1.0, batch_size=1, epochs=None, steps=None, clients=None, schedule=None
        )

    def for_client(self, client: str, draw: Callable[[], float]) -> Self:
        """The same with one client's length. `draw` gives a number from 0 up to 1, if there is a range."""
        own = (self.clients or {}).get(client, self)
        own = own if own.epochs or own.steps else self
        if isinstance(span := own.epochs or own.steps, tuple):
            span = span[0] + int(draw() * (span[1] - span[0] + 1))
        elif not self.clients:
            return self
        return replace(self, epochs=own.epochs and span, steps=own.steps and span, clients=None)

    def effective_steps(self, steps: Any) -> Any:
        """The sum of the coefficients that the gradients have after so many steps of SGD with momentum."""
        rho = self.momentum
        heavy_ball = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return steps + rho * heavy_ball if self.nesterov else heavy_ball

    def step_count(self, examples: int) -> int:
        """The optimizer steps in a round, for a client with this many examples."""
        assert not (isinstance(self.steps, tuple) or isinstance(self.epochs, tuple)), "call for_client first"
        return self.steps or (self.epochs or 1) * math.ceil(examples / self.batch_size)

    def examples_seen(self, examples: int) -> int:
        """The examples that those steps process, counting repeats."""
        epochs, batches = divmod(self.step_count(examples), math.ceil(examples / self.batch_size))
        return epochs * examples + batches * self.batch_size


class Stopping(Section, frozen=True, kw_only=True):
    """Early stopping: the metric to watch, and its patience or target."""

    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    min_delta: Amount = 0.0
    target: Number | None = None
