"""How scores are named in a round's metrics: SOURCE_METRIC, and SOURCE_METRIC/CLIENT for one client's."""

import re
from collections.abc import Mapping
from typing import Any

SOURCES = ("test", "holdout", "unseen")
INITIAL = "initial_"  # before the name of a score of the untrained model, in round 1's metrics
BASELINE = "baseline_accuracy"  # of giving everyone the commonest class. It is reported where a class is rare
SPREAD = tuple(f"accuracy_{part}" for part in ("min", "p10", "median", "p90", "max", "std"))

_FALLING = re.compile(r"loss|error|(^|_)(mae|mse|rmse|perplexity)($|_)")


def is_falling(name: str) -> bool:
    """Whether less of a metric is better, to judge by its name."""
    return bool(_FALLING.search(name.partition("/")[0]))


def is_score(key: str) -> bool:
    """Whether a key is a metric of the whole of some data, and not a detail such as a count or a bound."""
    source, _, name = key.partition("_")
    is_detail = name in ("examples", BASELINE, *SPREAD) or "/" in name or name.endswith("_bound")
    return source in SOURCES and not is_detail and not name.startswith("confusion")


def by_client(metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each client's own figures."""
    clients: dict[str, dict[str, Any]] = {}
    for key, value in metrics.items():
        name, slash, client = key.partition("/")
        if slash:
            clients.setdefault(client, {})[name] = value
    return clients
