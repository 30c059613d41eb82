"""The messages that pass between the coordinator, the participants and the run's store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import msgspec

from fedort.config.settings import UNCOMPRESSED, Compression, LocalSettings, Names
from fedort.config.settings.base import Amount, Count, Fraction, Number, Positive
from fedort.config.settings.privacy import Norm
from fedort.core.arrays import Array, Weights
from fedort.core.randomness import chance
from fedort.rounds import local_rules
from fedort.rounds.local_rules import LocalRule
from fedort.rounds.program import Traced

Metrics = dict[str, Any]  # one line of metrics.jsonl
BACK_TO = "back_to"  # the metric of a round that has gone back to an earlier one
SITE = "site/"  # with "examples/steps": the scalar by which an update of DP-SGD says what it was made of
TaskKind = Literal["train", "evaluate", "measure"]  # the last sums the features, if they are private
Scope = Literal["holdout", "test", "all"]  # which of its data a client evaluates on
State = dict[str, Array]  # what a server rule, or a client, keeps from round to round

# What a client starts from: the shared "weights", first "personal" values, and what it reads of the server's.
Broadcast = Mapping[str, Weights]


class Clipping(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The differential-privacy settings of a task: the clipping norm, and any local noise."""

    norm: Norm
    adaptive: bool = False  # whether the client reports if Δ was within the norm
    noise: Amount = 0.0  # standard deviations of the client's own noise: on Δ, and on that report
    count_noise: Amount = 0.0


class Shares(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says that a client's noise is one share of the sum's, in whole multiples of `grid`."""

    grid: Positive
    survivors: Count  # the fewest clients whose shares together are enough


class DpSgd(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of example-level privacy. Without a multiplier, each site calibrates its own."""

    norm: Norm  # of each example's gradient
    noise_multiplier: Amount | None
    epsilon: Positive | None  # the most that the run may spend
    delta: Annotated[float, msgspec.Meta(ge=1e-12, lt=1)]
    rounds: Count  # in which a site is expected to take part
    statistics: Amount | None = None  # the multiplier with which the features are measured, if they are
    piece_size: Count | None = None


class NoisyMoments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of a task that measures the features under differential privacy."""

    lows: tuple[Number, ...]
    highs: tuple[Number, ...]
    by_example: bool  # whether each example weighs 1, or else each client
    noise_multiplier: Amount  # of the client's own noise, so 0 if the server adds it


class Participation(msgspec.Struct, frozen=True, array_like=True):
    """How often a client's update has counted, and what it reported the last time."""

    count: int = 0
    last_round: int = 0
    examples: int | None = None
    loss: float | None = None


NEVER = Participation()


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How often a client may take part in a run, and how many rounds apart."""

    most: Count | None = None
    separation: Count = 1

    def allow(self, past: Participation, number: int) -> bool:
        """Whether a client with this past may train in a round. Repeating its last one adds nothing."""
        if not past.count or number == past.last_round:
            return True
        return past.count < (self.most or math.inf) and number - past.last_round >= self.separation

    def admit(self, client: str, last: "Checkpoint") -> bool:
        """Whether the run's own record lets a client into the round after this checkpoint."""
        return self.allow(last.participation.get(client, NEVER), last.round + 1)

    def within(self, rounds: int) -> int:
        """The most participations that so many rounds allow."""
        return min(self.most or rounds, -(-rounds // self.separation))


class Masking(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The secure-aggregation settings of a task."""

    range: Positive  # no change to a weight may be larger
    max_dropout: Fraction
    max_colluding: Fraction


class Wanted(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The statistics that a client is asked for, beside its loss and accuracy."""

    statistics: Names = ()
    bins: int = 0
    formulas: tuple[bytes, ...] = ()  # the graphs of the user's own metrics
    wholes: int = 0  # how many counts that makes,
    reals: int = 0  # and how many other numbers
    optional: bool = False  # whether a device of release 1 may leave them out


class Task(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A client's instructions for one round, sent as JSON. A device refuses a key that it does not know."""

    kind: TaskKind
    round: int
    seed: int
    local: LocalSettings
    holdout: Fraction = 0.0
    attempt: int = 0  # how often this round has had to start again
    rule: LocalRule | None = None
    weighted: bool = True  # by example count, or else equally
    personal: Names = ()
    compression: Compression = UNCOMPRESSED
    clipping: Clipping | None = None
    masking: Masking | None = None
    algorithm: Traced | None = None  # in place of `rule`
    scope: Scope = "holdout"
    wanted: Wanted | None = None
    limits: Limits | None = None
    shares: Shares | None = None
    dp_sgd: DpSgd | None = None
    moments: NoisyMoments | None = None

    @property
    def is_private(self) -> bool:
        """Whether nothing of the data may leave the client but the protected update."""
        return bool(self.clipping or self.dp_sgd)

    @property
    def draws_noise(self) -> bool:
        """Whether the client adds noise of its own, which it must not draw twice."""
        noisy = self.clipping and self.clipping.noise, self.moments and self.moments.noise_multiplier
        return bool(self.dp_sgd or any(noisy))

    @property
    def version(self) -> int:
        """The round whose weights the task starts from."""
        return self.round - (self.kind == "train")

    @property
    def keeps_state(self) -> bool:
        """Whether a client carries state from this task to its next one."""
        by_algorithm = self.algorithm.keeps_state if self.algorithm else local_rules.keeps_state(self.rule)
        return bool(self.personal or self.compression.error_feedback or by_algorithm)

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the scalars in a training update that depend on the content of the data."""
        return ("unclipped",) * self.clipping.adaptive if self.clipping else ("loss",) * (not self.dp_sgd)

    def for_client(self, client: str) -> Self:
        """The task with this client's own number of epochs or steps."""
        local = self.local.for_client(client, lambda: chance(self.seed, "length", self.round, client))
        return self if local is self.local else msgspec.structs.replace(self, local=local)

    def scalars(self, examples: int, loss: float) -> dict[str, float]:
        """The scalars that a client reports of its training, given its summed loss."""
        return self.counts(examples) | ({} if self.is_private else {"loss": loss})

    def counts(self, examples: int) -> dict[str, float]:
        """The scalars of a training update that follow from the number of examples.

        A server computes them itself, so that it need not trust a device for them.
        """
        if self.clipping:
            return {"weight": 1}
        weight, local = examples if self.weighted else 1, self.local
        implied = {name: weight * x for name, x in local_rules.implied(self.rule, local, examples).items()}
        site = {f"{SITE}{examples}/{local.step_count(examples)}": 1} if self.dp_sgd else {}
        return (
            {"examples": examples, "weight": weight, "seen": local.examples_seen(examples)} | implied | site
        )


@dataclass(frozen=True)
class Update:
    """The work of one client, or the sum of several clients' work.

    Updates add up: the scalars as they are, the vectors each multiplied by `scale`.
    """

    clients: tuple[str, ...]
    scalars: dict[str, float]
    vectors: dict[str, Array] = field(default_factory=dict)
    scale: float = 1.0
    packed: tuple[Array, ...] = ()  # one client's vectors in the form in which they travel
    statistics: Array | None = None  # those that the task wants


class Flight(msgspec.Struct, frozen=True, array_like=True, order=True):
    """A simulated client's training task that is still under way."""

    ends: float
    serial: int
    client: str
    round: int
    lost: bool


class Timeline(msgspec.Struct, frozen=True):
    """The state of a simulation's virtual clock."""

    now: float = 0.0
    launched: int = 0
    flights: tuple[Flight, ...] = ()


class Ledger(msgspec.Struct, frozen=True, omit_defaults=True):
    """The privacy ledger: how many noisy sums have been released, and the next clipping norm."""

    releases: int
    noise_multiplier: float
    sampling_rate: float
    norm: float
    sites: tuple[tuple[int, int], ...] = ()  # under DP-SGD, each kind of site's examples and steps a round


@dataclass(frozen=True)
class Checkpoint:
    """Everything needed to continue a run from the end of a round. Round 0 is the untrained model."""

    round: int
    weights: Weights
    state: State = field(default_factory=dict)  # the strategy's
    cohort: tuple[str, ...] = ()
    metrics: Metrics = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    # For each client that keeps state, the round of its last state that counted.
    counted: dict[str, int] = field(default_factory=dict)
    ledger: Ledger | None = None
    excluded: tuple[str, ...] = ()  # clients that may not train until the weights change
    participation: dict[str, Participation] = field(default_factory=dict)  # for limits or a cohort rule
    noise: State = field(default_factory=dict)  # the buffers of correlated noise, which are secret
