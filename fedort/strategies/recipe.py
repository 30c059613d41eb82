"""`Strategy`: a recipe of parts. The round loop belongs to the coordinator."""

from dataclasses import dataclass, field

from fedort.aggregation.cohort_rules import CohortRule
from fedort.aggregation.reducers import Reducer
from fedort.aggregation.server_rules import ServerRule, ServerSgd
from fedort.algorithms.algorithm import Algorithm
from fedort.core.arguments import checked
from fedort.rounds.local_rules import LocalRule


@checked
@dataclass(frozen=True, kw_only=True)
class Buffered:
    """Train asynchronously, and weigh each update by 1/√(1 + staleness). Nguyen et al. 2022.

    `concurrency` defaults to twice the round's clients, and `max_staleness` to no limit.
    """

    concurrency: int | None = None
    max_staleness: int | None = None


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """What clients do, and how the server combines their work. With no arguments, it is FedAvg."""

    algorithm: Algorithm | None = None
    local_rule: LocalRule | None = None  # in place of an algorithm: one that release 1's devices know too
    weighted: bool = True  # whether the mean goes by example count
    reducer: Reducer | None = None  # in place of the mean
    server_rule: ServerRule = field(default_factory=ServerSgd)
    buffered: Buffered | None = None
    cohort_rule: CohortRule | None = None  # in place of a uniform draw


def kind_of(thing: object) -> str:
    """The name of a thing's type, for the message that it is not a Strategy."""
    is_flowers = any(base.__module__.startswith("flwr.") for base in type(thing).__mro__)
    return type(thing).__name__ + ("; pass Flower's through fedort.flower.strategy" if is_flowers else "")
