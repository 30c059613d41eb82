"""A server's facts as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector

from fedort.server.status.facts import Facts

_GAUGES = (
    ("rounds_completed", "round", "Rounds that are committed and recorded"),
    ("rounds_planned", "rounds", "The experiment's rounds"),
    ("round_attempt", "attempt", "The attempt at the round under way, from 1"),
    ("clients_connected", "connected", "Clients that hold an id"),
    ("clients_working", "working", "Clients that hold a lease"),
    ("overloaded", "overloaded", "1 while more devices call than the server can answer"),
)
_TABLES = (
    (GaugeMetricFamily, "round_metric", "latest", "name", "The newest value of each of the run's metrics"),
    (GaugeMetricFamily, "transfers", "transfers", "direction", "Transfers under way"),
    (CounterMetricFamily, "calls", "calls", "method", "Calls received"),
    (CounterMetricFamily, "failures", "refusals", "reason", "Refused calls and updates, and lost tasks"),
    (CounterMetricFamily, "transferred_bytes", "traffic", "direction", "Bytes of models and updates"),
)


def exposition(facts: Facts) -> bytes:
    """The facts in Prometheus's text format."""
    return generate_latest(_Collector(facts))


class _Collector:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def collect(self) -> Iterator[Metric]:
        facts = self._facts
        yield from ProcessCollector(registry=None).collect()
        for name, key, meaning in _GAUGES:
            yield GaugeMetricFamily(f"fedort_{name}", meaning, facts[key])
        yield CounterMetricFamily(
            "fedort_restarts", "Starts of the server after the first", facts["restarts"]
        )
        for kind, name, key, label, meaning in _TABLES:
            yield _family(kind, name, meaning, [label], {(k,): value for k, value in facts[key].items()})

        waits = {(w["client"], w["stage"], w["trouble"] or "none"): w["seconds"] for w in facts["awaited"]}
        meaning = "For how long the round has waited for a site"
        yield _family(GaugeMetricFamily, "awaited_seconds", meaning, ["site", "stage", "trouble"], waits)
        expiries = {("device", d["id"]): d["expiry"] for d in facts["devices"] if d["expiry"]}
        expiries |= {("server", ""): facts["expiry"]} if facts["expiry"] else {}
        name, meaning = "credential_expiry_timestamp_seconds", "When a credential expires"
        yield _family(GaugeMetricFamily, name, meaning, ["holder", "site"], expiries)
        jobs = Counter((job["state"],) for job in facts.get("jobs", ()))
        yield _family(GaugeMetricFamily, "jobs", "The queue's latest jobs", ["state"], jobs)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    labels: list[str],
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"fedort_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
