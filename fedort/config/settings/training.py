"""The [round], [local] and [stopping] tables."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fedort.config.settings.base import (
    REQUIRED,
    Amount,
    Choice,
    Count,
    Fraction,
    Number,
    Positive,
    Proportion,
    Section,
    Whole,
)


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
    """How the clients' learning rate changes from round to round."""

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


class LocalSettings(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A client's local training in one round: its length, batches and optimizer."""

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count = 32
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Amount = 0.01
    momentum: Fraction = 0.0
    weight_decay: Amount | None = None
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    schedule: LrSchedule | None = None

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if self.optimizer == "adamw" and self.momentum:
            raise ValueError("momentum belongs to sgd; adamw takes betas")
        if self.optimizer == "sgd" and (self.betas, self.eps) != ((0.9, 0.999), 1e-8):
            raise ValueError("betas and eps belong to adamw")

    @property
    def decay(self) -> float:
        """The weight decay, which defaults as in PyTorch."""
        if self.weight_decay is not None:
            return self.weight_decay
        return 0.01 if self.optimizer == "adamw" else 0.0

    def step_count(self, examples: int) -> int:
        """The optimizer steps in a round, for a client with this many examples."""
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
