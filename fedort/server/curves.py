"""A run's metrics for the status page, thinned to a bounded number of points."""

from collections import defaultdict
from collections.abc import Iterable

from fedort.rounds.messages import Metrics

_MAX_POINTS = 500


class _Series:
    """Every `stride`th value of one metric, and its newest."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self._count, self._stride = 0, 1

    def add(self, point: tuple[int, float]) -> None:
        if self._count and (self._count - 1) % self._stride:  # the last was kept only for being the newest
            self.points.pop()
        if len(self.points) == _MAX_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride
        self.points.append(point)
        self._count += 1


class Curves:
    """Each metric is thinned by itself, and by its history alone, so a restart shows the same points."""

    def __init__(self, history: Iterable[Metrics] = ()) -> None:
        self.latest: Metrics = {}  # the newest value of each metric
        self._series = defaultdict[str, _Series](_Series)
        self._rows: list[Metrics] | None = None
        for metrics in history:
            self.add(metrics)

    def add(self, metrics: Metrics) -> None:
        for key, value in metrics.items():
            if isinstance(value, int | float):
                self.latest[key] = value
                if "/" not in key:  # no client's own
                    self._series[key].add((metrics["round"], value))
        self._rows = None

    def rows(self) -> list[Metrics]:
        """The points, as one line of metrics for each round that has any."""
        if self._rows is None:
            rows: dict[int, Metrics] = {}
            for key, series in self._series.items():
                for number, value in series.points:
                    rows.setdefault(number, {"round": number})[key] = value
            self._rows = [rows[number] for number in sorted(rows)]
        return self._rows
