"""A run's summary figures, and their mean and deviation over seeds."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedort.reporting.text import figure_text, unit_of
from fedort.reporting.trials import Trial, numbers

_TOTALS = ("seconds", "bytes_up", "bytes_down")
_BEST = {"test_accuracy": max, "test_loss": min, "holdout_accuracy": max, "holdout_loss": min}
_LATEST = ("simulated_time", "epsilon")  # these are running totals already


def figures_of(trial: Trial) -> dict[str, float]:
    """A run's scores and costs. A diverged run has only costs, since its last scores mean nothing."""
    series: dict[str, list[float]] = {}
    for line in trial.metrics:
        for key, value in numbers(line).items():
            series.setdefault(key, []).append(value)
    costs: dict[str, float] = {"rounds": len(trial.metrics)}
    costs |= {key: sum(series.pop(key, [])) for key in _TOTALS}
    costs["bytes"] = costs["bytes_up"] + costs["bytes_down"]
    costs |= {key: series.pop(key)[-1] for key in _LATEST if key in series}
    if trial.status == "diverged":
        return costs
    scores: dict[str, float] = {}
    for key, best in _BEST.items():
        if values := series.pop(key, None):
            scores |= {f"final_{key}": values[-1], f"best_{key}": best(values)}
    return scores | costs | {f"final_{key}": values[-1] for key, values in series.items()}


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    trials: Sequence[Trial]

    @cached_property
    def figures(self) -> dict[str, tuple[float, float | None]]:
        """The mean and sample deviation of each figure, over the runs that got furthest."""
        runs = [figures_of(trial) for trial in self._first_of(("finished", "stopped early"), ("unfinished",))]
        columns = {key: [run[key] for run in runs if key in run] for run in runs for key in run}
        return {
            key: (statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
            for key, values in columns.items()
        }

    @property
    def drawn(self) -> Sequence[Trial]:
        """The runs to draw. Diverged ones would distort the mean, so they count only if all diverged."""
        return self._first_of(("finished", "stopped early", "unfinished"))

    @property
    def mishaps(self) -> str:
        """A count of the runs that did not finish, such as "1 diverged", or an empty string."""
        counts = Counter(trial.status for trial in self.trials if trial.status != "finished")
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    def _first_of(self, *tiers: tuple[str, ...]) -> Sequence[Trial]:
        chosen = ([trial for trial in self.trials if trial.status in tier] for tier in tiers)
        return next(filter(None, chosen), self.trials)


@dataclass(frozen=True)
class Column:
    """A column of the summary table."""

    key: str
    title: str
    unit: str

    def text(self, group: Group) -> str:
        return figure_text(*group.figures[self.key], self.unit) if self.key in group.figures else "–"


def columns_for(groups: Sequence[Group]) -> list[Column]:
    """Choose the summary table's columns, from the figures that these runs have."""
    known = {key for group in groups for key in group.figures}
    scores: list[str] = []
    for data in ("test", "holdout"):
        if f"final_{data}_accuracy" in known:
            keys = [f"final_{data}_accuracy", f"best_{data}_accuracy", f"final_{data}_loss"]
        else:
            keys = [f"final_{data}_loss", f"best_{data}_loss"]
        scores += [key for key in keys if key in known][: 1 if scores else None]
    columns = [
        Column(key, key.removeprefix("final_").replace("_", " "), unit_of(key.partition("_")[2]))
        for key in scores or ["final_train_loss"]
    ]
    columns += [
        Column("epsilon", "ε", ""),
        Column("rounds", "rounds", "count"),
        Column("seconds", "wall time", "seconds"),
        Column("simulated_time", "simulated time", "seconds"),
        Column("bytes", "bytes", "bytes"),
    ]
    return [column for column in columns if column.key in known]
