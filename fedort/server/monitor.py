"""Counters and recent history for the status page and the metrics, in bounded memory."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from fedort.rounds.messages import Metrics

_MAX_POINTS = 500
_MAX_FAILURES = 50
_ROUTINE = ("outdated", "rate", "uploads", "downloads")  # counted, and not worth a line each


class Monitor:
    """Counts calls, refusals and traffic, and keeps recent failures and a thinned curve of the metrics."""

    def __init__(self, history: Iterable[Metrics]) -> None:
        self.calls: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.traffic: Counter[str] = Counter(up=0, down=0)
        self.failures: deque[dict[str, Any]] = deque(maxlen=_MAX_FAILURES)
        self.latest: Metrics = {}  # the newest value of each metric
        self.curve: list[Metrics] = []
        past = list(history)
        for metrics in past[:: -max(1, len(past) // _MAX_POINTS)][::-1]:
            self.note_round(metrics)

    def note_round(self, metrics: Metrics) -> None:
        """Add a round's metrics. It runs on another thread, so it replaces values and mutates none."""
        numbers = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        self.latest = self.latest | numbers
        curve = [
            *self.curve,
            {key: value for key, value in numbers.items() if "/" not in key},
        ]  # no client's own
        if len(curve) > _MAX_POINTS:  # lose the point with the closest neighbours, and an evaluated one last
            gaps = {at: curve[at + 1]["round"] - curve[at - 1]["round"] for at in range(1, len(curve) - 1)}
            richest = max(map(len, curve))
            del curve[min(gaps, key=lambda at: gaps[at] * (4 if len(curve[at]) == richest else 1))]
        self.curve = curve

    def note_refusal(self, reason: str, message: str, client: str = "") -> None:
        """Count a refusal, and list it among the failures unless it is routine."""
        self.refusals[reason] += 1
        if reason in _ROUTINE:
            return
        failure = {"client": client, "reason": reason, "message": message}
        last = self.failures[0] if self.failures else {}
        repeated = self.failures.popleft()["count"] if failure.items() <= last.items() else 0
        self.failures.appendleft(failure | {"time": time.time(), "count": repeated + 1})
