"""Makes a strategy's algorithm ready for a run: traces it against the model, and prepares its losses."""

import copy
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.rehearsal import Rehearsal
from fedort.algorithms.tracing.tracer import AlgorithmTrace, trace
from fedort.config.settings import LocalSettings
from fedort.core.manifest import Manifest
from fedort.engine.model_values import ModelValues
from fedort.preparation.parts import made_up_batches, prepare_part
from fedort.rounds.messages import State
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program
from fedort.store.bundle import Bundle


def trace_algorithm(
    algorithm: Algorithm,
    server_rule: ServerRule,
    local: LocalSettings,
    bundle: Bundle,
    split: ParameterSplit,
    debugging: bool,
) -> AlgorithmTrace:
    """The algorithm's trace, whose program has no parts yet."""
    values = ModelValues(bundle, cache(partial(made_up_batches, bundle)))
    rehearse = cache(partial(_rehearse, server_rule, split.shared.of_weights()))
    return trace(algorithm, local.relative(), split, values, rehearse, debugging)


def with_parts(traced: AlgorithmTrace, bundle: Bundle) -> Program:
    """The whole program, with the gradient graph for each of its losses prepared and checked."""
    return replace(traced.program, parts={n: prepare_part(bundle, loss) for n, loss in traced.losses.items()})


def _rehearse(rule: ServerRule, shared: Manifest, sent: tuple[tuple[str, tuple[int, ...]], ...]) -> Rehearsal:
    """Learn the shapes of the rule's state, by calling a copy of it on made-up values."""
    size, state, failure = shared.trainable_size, State(), None
    values = {name: np.ones(shape)[()] for name, shape in sent}
    aggregate = Aggregate(1, np.ones(size, np.float32), np.ones(size), values, 1, 1, shared)
    try:
        with np.errstate(all="ignore"):
            copy.deepcopy(rule).step(aggregate, state)
    except Exception as error:  # the made-up values may be the cause, and round 1 reports a real failure
        failure = error
    layouts = {name: None if np.shape(value) == (size,) else np.shape(value) for name, value in state.items()}
    return Rehearsal(layouts, failure)
