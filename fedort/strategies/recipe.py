"""A strategy is a short recipe of parts. The round loop belongs to the coordinator."""

from dataclasses import dataclass, field

from fedort.aggregation.reducers import Reducer
from fedort.aggregation.server_rules import ServerRule, ServerSgd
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
    """With no arguments, this is FedAvg."""

    local_rule: LocalRule | None = None
    weighted: bool = True  # whether the mean goes by example count
    reducer: Reducer | None = None  # in place of the mean
    server_rule: ServerRule = field(default_factory=ServerSgd)
    buffered: Buffered | None = None


def kind_of(thing: object) -> str:
    """What was given in place of a Strategy, for a message."""
    is_flowers = any(base.__module__.startswith("flwr.") for base in type(thing).__mro__)
    return type(thing).__name__ + ("; pass Flower's through fedort.flower.strategy" if is_flowers else "")
