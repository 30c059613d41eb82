"""The strategies that an experiment can name."""

from collections.abc import Callable
from typing import Any

from fedort.aggregation.reducers import Krum, Median, TrimmedMean
from fedort.aggregation.server_rules import (
    ServerAdagrad,
    ServerAdam,
    ServerMomentum,
    ServerRule,
    ServerSgd,
    ServerYogi,
)
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.ditto import Ditto
from fedort.algorithms.feddyn import FedDyn, FedDynServer
from fedort.algorithms.fedrep import FedRep
from fedort.algorithms.fedsam import FedSam
from fedort.algorithms.mimelite import MimeLite, MimeServer
from fedort.algorithms.moon import Moon
from fedort.algorithms.pfedme import PFedMe
from fedort.algorithms.qfedavg import QFedAvg, QFedAvgServer
from fedort.config.settings import StrategySettings
from fedort.config.user_code import resolve, users_code
from fedort.core.errors import InputError
from fedort.rounds.local_rules import ControlVariates, NormalizedSteps, Proximal
from fedort.strategies.recipe import Buffered, Strategy, kind_of


def _plain(keys: Any, **parts: Any) -> Strategy:
    return Strategy(server_rule=ServerSgd(lr=keys.server_lr), **parts)


def _unweighted(algorithm: Algorithm, server_rule: ServerRule) -> Strategy:
    return Strategy(algorithm=algorithm, server_rule=server_rule, weighted=False)


def _adaptive(rule: type[ServerAdam]) -> Callable[[Any], Strategy]:
    return lambda keys: Strategy(
        server_rule=rule(lr=keys.server_lr, beta1=keys.beta1, beta2=keys.beta2, tau=keys.tau)
    )


_RECIPES: dict[str, Callable[[Any], Strategy]] = {
    "fedavg": _plain,  # McMahan et al. 2017
    "fedprox": lambda keys: _plain(keys, local_rule=Proximal(keys.mu)),
    "fedavgm": lambda keys: Strategy(server_rule=ServerMomentum(lr=keys.server_lr, momentum=keys.momentum)),
    "fedadam": _adaptive(ServerAdam),
    "fedyogi": _adaptive(ServerYogi),
    "fedadagrad": _adaptive(ServerAdagrad),
    "scaffold": lambda keys: _plain(keys, local_rule=ControlVariates(), weighted=False),
    "fednova": lambda keys: _plain(keys, local_rule=NormalizedSteps()),
    "median": lambda keys: _plain(keys, reducer=Median()),
    "trimmed-mean": lambda keys: _plain(keys, reducer=TrimmedMean(keys.trim)),
    "krum": lambda keys: _plain(keys, reducer=Krum(keys.byzantine, keep=keys.keep)),
    "fedbuff": lambda keys: _plain(
        keys,
        buffered=Buffered(concurrency=keys.concurrency, max_staleness=keys.max_staleness),
        weighted=False,
    ),
    "feddyn": lambda keys: _unweighted(FedDyn(keys.alpha), FedDynServer(ServerSgd(lr=keys.server_lr))),
    "ditto": lambda keys: _plain(keys, algorithm=Ditto(keys.mu)),
    "moon": lambda keys: _plain(keys, algorithm=Moon(keys.mu, keys.temperature, keys.layer)),
    "fedsam": lambda keys: _plain(keys, algorithm=FedSam(keys.rho)),
    "fedrep": lambda keys: _plain(keys, algorithm=FedRep(keys.head_epochs)),
    "pfedme": lambda keys: _plain(keys, algorithm=PFedMe(keys.mu, keys.inner_lr, keys.inner_steps)),
    "mimelite": lambda keys: _unweighted(
        MimeLite(keys.momentum), MimeServer(keys.momentum, ServerSgd(lr=keys.server_lr))
    ),
    "qfedavg": lambda keys: _unweighted(QFedAvg(keys.q), QFedAvgServer(ServerSgd(lr=keys.server_lr))),
}


def make_strategy(settings: StrategySettings) -> Strategy:
    """The built-in strategy of that name, or the user's own that the name refers to."""
    if settings.name in _RECIPES:
        return _RECIPES[settings.name](settings.resolved())
    found = resolve(settings.name, "strategy.name")
    if callable(found):
        with users_code(f"strategy.name: calling {settings.name}"):
            found = found(**settings.options or {})
    elif settings.options:
        raise InputError(f"strategy.options: {settings.name} is not a function, so it takes none")
    if isinstance(found, Algorithm):
        return Strategy(algorithm=found)
    if not isinstance(found, Strategy):
        raise InputError(
            f"strategy.name: {settings.name} must give a Strategy or an Algorithm, not {kind_of(found)}"
        )
    return found
