"""Start-up checks that a strategy's parts and an experiment's settings go together."""

import inspect
import math
from typing import Any

from fedort.aggregation.reducers import Krum, TrimmedMean
from fedort.aggregation.schedules import Asynchronous, Poisson, Schedule, Synchronous
from fedort.aggregation.server_rules import ServerAdagrad, ServerAdam, ServerMomentum, ServerSgd, ServerYogi
from fedort.algorithms import Algorithm, release1
from fedort.config import validation
from fedort.config.experiment import Experiment
from fedort.config.settings import RoundSettings, StrategySettings
from fedort.config.user_code import users_code
from fedort.core.arguments import refusal
from fedort.core.errors import InputError
from fedort.rounds.local_rules import LocalRule, Proximal
from fedort.rounds.program import Program
from fedort.strategies import protection
from fedort.strategies.recipe import Buffered, Strategy, kind_of

_NAMED_BY: dict[type, str] = {
    Proximal: "fedprox",
    TrimmedMean: "trimmed-mean",
    Krum: "krum",
    Buffered: "fedbuff",
}
_NAMED_BY |= {ServerSgd: "fedavg", ServerMomentum: "fedavgm"}
_NAMED_BY |= dict.fromkeys((ServerAdam, ServerYogi, ServerAdagrad), "fedadam")


def check(strategy: Strategy, experiment: Experiment) -> None:
    """Refuse combinations that are unsound. Sizes that the experiment leaves unset are not judged."""
    _check_parts(strategy)
    protection.check(strategy, experiment)
    rounds, is_plain_mean = experiment.round, not (strategy.reducer or strategy.buffered)
    release1.check(strategy.local_rule, experiment, strategy.weighted, is_plain_mean)
    if strategy.buffered and strategy.reducer:
        raise InputError("buffered updates start from different weights, so a reducer cannot compare them")
    if strategy.buffered and rounds != RoundSettings(clients=rounds.clients):
        raise InputError(
            "FedBuff never waits for a particular client, so it takes no round.min_clients, over_select or "
            "deadline; limit strategy.max_staleness"
        )
    key = "round.min_clients" if rounds.min_clients else "round.clients"
    fewest = rounds.min_clients or rounds.clients or experiment.data.clients
    if fewest and fewest < (needed := getattr(strategy.reducer, "least_clients", 1)):
        raise InputError(f"{strategy.reducer} needs at least {needed} updates a round, and {key} is {fewest}")


def check_program(strategy: Strategy, program: Program) -> None:
    """Refuse what the other parts could not do for the traced algorithm."""
    if strategy.reducer and (sent := program.of("sent")):
        raise InputError(
            f"a reducer combines Δ alone, and the algorithm also sends {sent[0].name!r}; use the mean"
        )
    if strategy.buffered and (adding := [sent for sent, _ in program.accumulations()]):
        raise InputError(
            f"the algorithm sends {adding[0].name!r} with accumulate=True, but FedBuff weighs down what is "
            "stale, so the server's sum would part from the clients'"
        )


def population_of(experiment: Experiment) -> int | None:
    """The number of clients that train, if it is known."""
    clients = experiment.data.clients
    return clients and max(experiment.evaluation.training_count(clients), experiment.round.clients or 1)


def make_schedule(strategy: Strategy, experiment: Experiment) -> Schedule:
    """The schedule of an experiment whose cohort size is known, after the checks that need that size."""
    check(strategy, experiment)
    rounds, population = experiment.round, population_of(experiment)
    assert rounds.clients is not None
    protection.check_population(experiment, population)
    algorithm = strategy.algorithm or release1.algorithm_for(strategy.local_rule, experiment.local)
    with users_code(f"{type(algorithm).__name__}.check"):
        algorithm.check(experiment)

    def at_most_everyone(count: int) -> int:
        return min(count, population or count)

    if experiment.privacy.sampling == "poisson":
        return Poisson(rounds.clients, rounds.deadline or math.inf)
    if buffered := strategy.buffered:
        if population and (buffered.concurrency or 0) > population:
            raise InputError(
                f"strategy.concurrency is {buffered.concurrency}, but there are only {population} clients"
            )
        staleness = math.inf if buffered.max_staleness is None else buffered.max_staleness
        return Asynchronous(
            rounds.clients, at_most_everyone(buffered.concurrency or 2 * rounds.clients), staleness
        )
    invitations = at_most_everyone(math.ceil(rounds.clients * rounds.over_select - 1e-9))
    return Synchronous(
        rounds.clients, rounds.min_clients or rounds.clients, invitations, rounds.deadline or math.inf
    )


def _check_parts(strategy: Strategy) -> None:
    if not isinstance(strategy, Strategy):
        raise InputError(f"a strategy must be a fedort.strategies.Strategy, not {kind_of(strategy)}")
    if not isinstance(strategy.local_rule, LocalRule | None):
        raise InputError(
            "local_rule is Proximal, ControlVariates or NormalizedSteps; pass your own as algorithm"
        )
    if not isinstance(algorithm := strategy.algorithm, Algorithm | None):
        raise InputError(
            f"a strategy's algorithm is an instance of a subclass of fedort.Algorithm, not {algorithm!r}"
        )
    if strategy.algorithm and strategy.local_rule:
        raise InputError("a strategy has an algorithm or a local_rule, not both")
    if strategy.buffered and not isinstance(strategy.buffered, Buffered):
        raise refusal("Strategy", "buffered", Buffered | None, strategy.buffered)
    for key, method in ("server_rule", "step"), ("reducer", "reduce"), ("cohort_rule", "choose"):
        part = getattr(strategy, key)
        if (part or key == "server_rule") and (isinstance(part, type) or not hasattr(part, method)):
            raise InputError(f"a strategy's {key} must be an object with a method {method}, not {part!r}")
    for part in list[Any]((strategy.local_rule, strategy.reducer, strategy.server_rule, strategy.buffered)):
        if name := _NAMED_BY.get(type(part)):  # the built-in parts take what an experiment's keys do
            keys = {
                "server_lr" if key == "lr" else key: getattr(part, key)
                for key in inspect.signature(type(part)).parameters
            }
            validation.convert({"name": name} | keys, StrategySettings, type(part).__name__)
