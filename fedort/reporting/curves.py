"""A group's curves: the mean and deviation over seeds, at few enough rounds to keep the page small."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.reporting.trials import Trial, is_per_client, numbers
from fedort.rounds.scores import INITIAL


def curves_of(trials: Sequence[Trial], points: int, digits: int = 4) -> dict[str, Any]:
    """A group's curves, as columns of equal length with None for a missing value. Nothing is smoothed."""
    tables = _tables(trials)
    moments = {key: _moments(table) for key, table in tables.items()}
    kept = _thin([mean for mean, _, _ in moments.values()], points)
    means = {key: np.nan_to_num(mean) for key, (mean, _, _) in moments.items()}

    # Sums of each round's mean cost, which never run backwards when one seed ends before the others.
    axes = {"seconds": np.cumsum(means.get("seconds", []))}
    axes["bytes"] = np.cumsum(means.get("bytes_up", 0) + means.get("bytes_down", 0))
    if "simulated_time" in tables:
        steps = np.diff(np.insert(tables["simulated_time"][:, 1:], 0, 0, axis=1), prepend=0)
        axes["simulated_time"] = np.nancumsum(_moments(steps)[0])
    return {
        "axes": {"round": kept.tolist()} | {key: _brief(x[kept], digits + 1) for key, x in axes.items()},
        "seeds": [sum(len(trial.metrics) >= at for trial in trials) for at in kept.tolist()],
        "mean": {key: _brief(mean[kept], digits) for key, (mean, _, _) in moments.items()},
        "deviation": {
            key: _brief(deviation[kept], digits)
            for key, (_, deviation, count) in moments.items()
            if count.max() > 1 and np.nanmax(deviation)
        },
    }


def _tables(trials: Sequence[Trial]) -> dict[str, Array]:
    """For each metric, its values by seed and by round from 0, and NaN where there is none."""
    shape = len(trials), 1 + max(len(trial.metrics) for trial in trials)
    tables: dict[str, Array] = {}
    for row, trial in enumerate(trials):
        for number, line in enumerate(trial.metrics, start=1):
            for key, value in numbers(line).items():
                if not is_per_client(key):
                    if (name := key.removeprefix(INITIAL)) not in tables:
                        tables[name] = np.full(shape, np.nan)
                    tables[name][row, number * (name == key)] = value
    return tables


def _moments(table: Array) -> tuple[Array, Array, Array]:
    """The mean, sample deviation and count over seeds, for each round."""
    count = np.isfinite(table).sum(axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(table, axis=0) / count
        deviation = np.sqrt(np.nansum((table - mean) ** 2, axis=0) / (count - 1))
    return mean, np.where(count > 1, deviation, np.nan), count


def _thin(columns: list[Array], points: int) -> Array:
    """Choose about `points` rounds that cover each column's whole length, its ends and its extremes."""
    if not columns:
        return np.arange(0)
    length = len(columns[0])
    # The early stretches are shorter, since curves change fastest there.
    edges = np.union1d(np.linspace(0, length, points + 1), np.geomspace(1, length, points // 4))
    stretch = np.searchsorted(edges, np.arange(length), side="right")
    kept = np.zeros(length, bool)
    # The sparsest go first, so that the others can share their rounds.
    for column in sorted(columns, key=lambda column: np.isfinite(column).sum()):
        if len(at := np.flatnonzero(np.isfinite(column))):
            kept[[at[0], at[-1], np.nanargmin(column), np.nanargmax(column)]] = True
            bare = at[~np.isin(stretch[at], stretch[at[kept[at]]])]
            kept[bare[np.unique(stretch[bare], return_index=True)[1]]] = True
    return np.flatnonzero(kept)


def _brief(values: Array, digits: int) -> list[float | None]:
    """Round values to significant digits for JSON, with None for NaN."""
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in values]
