"""A run's summary figures, and their mean and deviation over seeds."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedort.reporting.text import figure_text, title_of, unit_of
from fedort.reporting.trials import Trial, is_per_client, numbers
from fedort.rounds.scores import BASELINE, SOURCES, is_falling, is_score

_TOTALS = ("seconds", "bytes_up", "bytes_down")
_MOST_SCORES = 6  # columns, for the data that comes first
_LATEST = ("simulated_time", "epsilon")  # these are running totals already


def figures_of(trial: Trial) -> dict[str, float]:
    """A run's scores and costs. A diverged run has only costs, since its last scores mean nothing."""
    series: dict[str, list[float]] = {}
    for line in trial.metrics:
        for key, value in numbers(line).items():
            if not is_per_client(key):
                series.setdefault(key, []).append(value)
    costs: dict[str, float] = {"rounds": len(trial.metrics)}
    costs |= {key: sum(series.pop(key, [])) for key in _TOTALS}
    costs["bytes"] = costs["bytes_up"] + costs["bytes_down"]
    costs |= {key: series.pop(key)[-1] for key in _LATEST if key in series}
    if trial.status == "diverged":
        return costs
    scores: dict[str, float] = {}
    for key in in_order(series):
        values = series.pop(key)
        scores |= {f"final_{key}": values[-1], f"best_{key}": (min if is_falling(key) else max)(values)}
    return scores | costs | {f"final_{key}": values[-1] for key, values in series.items()}


def in_order(keys: Iterable[str]) -> list[str]:
    """The scores among these keys, by their data: the accuracy, then any other metrics, and the loss last."""
    places = {"accuracy": -1, "loss": 1}
    parts = {key: key.partition("_") for key in keys if is_score(key)}
    return sorted(parts, key=lambda key: (SOURCES.index(parts[key][0]), places.get(parts[key][2], 0)))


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

    @property
    def doubt(self) -> str:
        """A warning, if the accuracy is no better than that of giving everyone the commonest class."""
        pairs = (
            [self.figures.get(f"final_{source}_{key}") for key in ("accuracy", BASELINE)]
            for source in SOURCES
        )
        is_idle = any(own and baseline and own[0] <= baseline[0] + 1e-9 for own, baseline in pairs)
        return "no better than the commonest class" * is_idle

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
    known = {key: None for group in groups for key in group.figures}
    finals = in_order(key.removeprefix("final_") for key in known if key.startswith("final_"))
    scores: list[str] = []
    for source in SOURCES:
        if own := [key for key in finals if key.startswith(f"{source}_")]:
            keys = [f"final_{own[0]}", f"best_{own[0]}", *(f"final_{key}" for key in own[1:])]
            scores += [keys[0], *keys[2:-1][:1]] if scores else keys[:_MOST_SCORES]
    columns = [
        Column(key, title_of(key.removeprefix("final_")), unit_of(key.partition("_")[2]))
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
