"""Which of an experiment's settings, and of a message's config, a Flower client honours."""

import json
import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fedort.config.experiment import Experiment
from fedort.config.validation import flatten
from fedort.core.errors import InputError
from fedort.rounds.local_rules import Proximal
from fedort.rounds.messages import Task

# The spellings of Flower's two APIs and of its examples.
ROUND_KEYS = ("server-round", "server_round", "current_round")
MU_KEYS = ("proximal-mu", "proximal_mu")
_LR_KEYS = ("lr", "learning-rate", "learning_rate")

# Whatever is not listed is refused once it is set, so a new setting cannot be ignored by oversight.
_HONOURED = ("seed", "rounds", "model", "data", "local", "strategy.mu", "strategy.personal", "round.clients")
_HARMLESS = ("eval_every", "keep_rounds", "keep_best", "server")
_INSTEAD = {
    "strategy": "Flower's strategy does the aggregating",
    "round": "Flower's strategy chooses the clients, and how long to wait",
    "privacy": "use Flower's own mods and strategy wrappers, or run the experiment in fedort",
    "compression": "Flower carries whole weights",
    "evaluation": "Flower's strategy does the evaluating; use fedort evaluate on the result",
}


def check_carries_over(experiment: Experiment) -> None:
    """Refuse what would change a run in fedort, and could not change one in Flower."""
    usual = flatten(Experiment(rounds=1, model=experiment.model).to_dict())
    for key, value in flatten(experiment.to_dict()).items():
        table = key.partition(".")[0]
        known = {key, table} & {*_HONOURED, *_HARMLESS}
        local_only = (key, value) in (("strategy.name", "fedprox"), ("strategy.server_lr", 1))
        if value != usual.get(key) and (key == "data.site_test" or not known) and not local_only:
            reason = _INSTEAD.get(table, "only fedort's simulator or server acts on it")
            raise InputError(f"{key} = {json.dumps(value)} does not carry over to Flower: {reason}. Unset it")


def check_population(experiment: Experiment, clients: int | None) -> None:
    if clients and (cohort := experiment.round.clients or clients) != clients:
        raise InputError(
            f"round.clients = {cohort}, of {clients} clients, does not carry over to Flower: "
            f"{_INSTEAD['round']}. Unset it, and give the strategy fraction_train"
        )


def training_task(
    experiment: Experiment, config: Mapping[str, Any], number: int, personal: tuple[str, ...]
) -> Task:
    """The task for a Flower round: the experiment's, with any rate or μ from the message's config."""
    local = experiment.local.relative()
    lr = local.lr
    if local.schedule:
        schedule = local.schedule.resolved()
        if schedule.final is not None and schedule.rounds is None:
            schedule = replace(schedule, rounds=experiment.rounds)
        lr *= schedule.at(number)
    local = replace(local, lr=amount(config, _LR_KEYS, lr), schedule=None)
    mu = amount(config, MU_KEYS, experiment.strategy.resolved().mu or 0)
    rule = Proximal(mu) if mu else None
    return Task(
        "train", number, experiment.seed, local, experiment.data.holdout, rule=rule, personal=personal
    )


def amount(config: Mapping[str, Any], keys: tuple[str, ...], default: float) -> float:
    """The number that a config gives under any of these spellings."""
    found = {key: config[key] for key in keys if key in config}
    for key, value in found.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise InputError(f"the config's {key} must be a number from 0 up, not {value!r}")
    if len(set(found.values())) > 1:
        raise InputError(f"the config's {' and '.join(found)} disagree")
    return float(next(iter(found.values()), default))
