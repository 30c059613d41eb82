"""A running server's state, as JSON for the page and as Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector

from fedort.coordinator.coordinator import RoundState
from fedort.server.dispatcher import Dispatcher
from fedort.server.service import Service

Facts = dict[str, Any]
_MAX_DEVICES = 200


def gather(dispatcher: Dispatcher, service: Service) -> Facts:
    """A snapshot of the server's state. Call it on the server's event loop."""
    manager, now = dispatcher.manager, time.monotonic()
    writer, monitor = manager.writer, manager.monitor
    clients = manager.roster.clients()
    working = {client: lease for client in clients if (lease := manager.open_lease(client))}

    def device(client: str) -> Facts:
        state = "waiting"
        if lease := working.get(client):
            upload = lease.upload
            state = "training" if lease.task.kind == "train" else "evaluating"
            state = f"uploading, {upload.received / upload.size:.0%}" if upload.received else state
        return {"id": client, "state": state, "silent_seconds": now - manager.roster.heard(client)}

    state = dispatcher.stall or ("training" if working else "waiting for clients")
    if writer.coordinator.state is not RoundState.TRAINING:
        state = "finishing the round"
    if manager.end is not None:
        state = "stopped" if manager.end.error else "complete"
    return {
        "run": writer.journal.folder.absolute().name,
        "state": state,
        "round": writer.journal.recorded,
        "rounds": writer.rounds,
        "cohort": dispatcher.collector.schedule.goal,
        "connected": len(clients),
        "working": len(working),
        "transfers": {"up": len(service.uploads), "down": len(service.downloads)},
        "devices": [
            device(client) for client in sorted(clients, key=lambda c: c not in working)[:_MAX_DEVICES]
        ],
        "failures": list(monitor.failures),
        "latest": monitor.latest,
        "curve": monitor.curve,
        "calls": dict(monitor.calls),
        "refusals": dict(monitor.refusals),
        "traffic": dict(monitor.traffic),
    }


def exposition(facts: Facts) -> bytes:
    """The snapshot in Prometheus's text format."""
    return generate_latest(_Collector(facts))


class _Collector:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def collect(self) -> Iterator[Metric]:
        yield from ProcessCollector(registry=None).collect()
        for name, key, meaning in (
            ("rounds_completed", "round", "Rounds that are committed and recorded"),
            ("rounds_planned", "rounds", "The experiment's rounds"),
            ("clients_connected", "connected", "Clients that hold an id"),
            ("clients_working", "working", "Clients that hold a lease"),
        ):
            yield GaugeMetricFamily(f"fedort_{name}", meaning, self._facts[key])
        for kind, name, key, label, meaning in (
            (
                GaugeMetricFamily,
                "round_metric",
                "latest",
                "name",
                "The newest value of each of the run's metrics",
            ),
            (GaugeMetricFamily, "transfers", "transfers", "direction", "Transfers under way"),
            (CounterMetricFamily, "calls", "calls", "method", "Calls received"),
            (
                CounterMetricFamily,
                "failures",
                "refusals",
                "reason",
                "Refused calls and updates, and lost tasks",
            ),
            (CounterMetricFamily, "transferred_bytes", "traffic", "direction", "Bytes of models and updates"),
        ):
            family = kind(f"fedort_{name}", meaning, labels=[label])
            for value, number in self._facts[key].items():
                family.add_metric([value], number)
            yield family
