"""The parts that strategies are made of. docs/strategies.md shows how to make one's own."""

from fedort.aggregation.cohort_rules import Candidate, CohortRule, Draw
from fedort.aggregation.reducers import Krum, Median, Reducer, TrimmedMean
from fedort.aggregation.server_rules import (
    Aggregate,
    ServerAdagrad,
    ServerAdam,
    ServerMomentum,
    ServerRule,
    ServerSgd,
    ServerYogi,
)
from fedort.aggregation.updates import Updates
from fedort.rounds.local_rules import ControlVariates, NormalizedSteps, Proximal
from fedort.strategies.recipe import Buffered, Strategy

__all__ = [
    "Aggregate",
    "Buffered",
    "Candidate",
    "CohortRule",
    "ControlVariates",
    "Draw",
    "Krum",
    "Median",
    "NormalizedSteps",
    "Proximal",
    "Reducer",
    "ServerAdagrad",
    "ServerAdam",
    "ServerMomentum",
    "ServerRule",
    "ServerSgd",
    "ServerYogi",
    "Strategy",
    "TrimmedMean",
    "Updates",
]
