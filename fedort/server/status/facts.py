"""A server's state, as JSON for the status page. Times are in seconds since 1970."""

import asyncio
import heapq
import time
from typing import Any

import msgspec

from fedort.coordinator.coordinator import RoundState
from fedort.core.errors import listing
from fedort.server.lateness import SILENT_SECONDS, Awaited
from fedort.server.served_run import ServedRun
from fedort.store.operations import Site

Facts = dict[str, Any]
_MAX_DEVICES = 200


def without_a_run() -> Facts:
    """The facts of a server that has had no run yet. They have every key that `gather` gives."""
    numbers = dict.fromkeys(("round", "rounds", "cohort", "connected", "working", "sites", "attempt"), 0)
    lists: Facts = {key: [] for key in ("devices", "awaited", "failures", "curve", "starts")}
    tables: Facts = {key: {} for key in ("latest", "calls", "refusals", "transfers")}
    state = {"run": "", "state": "waiting for a job", "health": "idle", "restarts": 0}
    return state | numbers | lists | tables | {"traffic": {"up": 0, "down": 0}}


def gather(run: ServedRun) -> Facts:
    """A snapshot of a run that is being served. Call it on the server's event loop."""
    manager, monitor, now = run.manager, run.monitor, time.monotonic()
    awaited, history = run.dispatcher.lateness.awaited(now), monitor.history
    state, health = _state(run, awaited)
    return {
        "run": run.service.job.name,
        "state": state,
        "health": health,
        "round": run.writer.journal.recorded,
        "rounds": run.writer.rounds,
        "attempt": manager.collector.attempt + 1,
        "cohort": manager.collector.schedule.goal,
        "connected": len(manager.roster),
        "working": sum(wait.trouble != "absent" for wait in awaited),
        "sites": len(history.sites),
        "transfers": {"up": len(run.service.uploads), "down": len(run.service.downloads)},
        "awaited": msgspec.to_builtins(awaited[:_MAX_DEVICES]),
        "devices": _devices(run, {wait.client: wait for wait in awaited}, now),
        "failures": msgspec.to_builtins(history.incidents),
        "starts": history.starts,
        "restarts": history.restarts,
        "latest": dict(run.curves.latest),
        "curve": run.curves.rows(),
        "calls": dict(monitor.calls),
        "refusals": dict(monitor.refusals),
        "traffic": dict(monitor.traffic),
    }


def after_the_end(run: ServedRun, error: BaseException | None) -> Facts:
    """The last snapshot of a run, which `error` may have ended."""
    facts = gather(run)
    if isinstance(error, asyncio.CancelledError) and run.manager.end is None:
        facts |= {"state": "stopped: the server has been shut down", "health": "idle"}
    elif error and not isinstance(error, asyncio.CancelledError):
        facts |= {"state": f"stopped: {error}", "health": "failed"}
    elif run.manager.end is None:
        facts |= {"state": "paused", "health": "idle"}
    devices = [device | {"state": "-", "trouble": None} for device in facts["devices"]]
    return facts | {"awaited": [], "working": 0, "connected": 0, "devices": devices}


def _state(run: ServedRun, awaited: list[Awaited]) -> tuple[str, str]:
    """The run's state in words, and whether it is "running", "stalled", "complete" or "failed"."""
    manager, writer = run.manager, run.writer
    if manager.end is not None and manager.end.error:
        return f"stopped: {manager.end.error}", "failed"
    if writer.coordinator.state is RoundState.FINISHED:
        done = f"{writer.journal.recorded} of {writer.rounds}"
        return f"stopped at {done}: {writer.stopped}" if writer.stopped else f"complete, {done}", "complete"
    if stall := run.dispatcher.lateness.stall:
        return stall, "stalled"
    if troubled := [wait.client for wait in awaited if wait.trouble]:
        return f"waiting for {listing(troubled, 4)}", "stalled"
    if writer.coordinator.state is not RoundState.TRAINING:
        return (
            "evaluating" if writer.coordinator.state is RoundState.EVALUATING else "finishing the round",
            "running",
        )
    if attempt := manager.collector.attempt:
        return f"round {writer.journal.recorded + 1} has had to start again: attempt {attempt + 1}", "stalled"
    return "training" if awaited else "waiting for clients", "running"


def _devices(run: ServedRun, awaited: dict[str, Awaited], now: float) -> list[Facts]:
    """The sites that matter most just now: those awaited, those in trouble, and then by name."""
    roster, clock = run.manager.roster, time.time()

    def device(client: str, site: Site) -> Facts:
        heard = roster.heard(client)
        last = site.last_heard if heard is None else clock - now + heard
        state, trouble = "waiting", None
        if client not in roster:
            state, trouble = site.absence or "has not come back", None if site.absence == "left" else "absent"
        elif wait := awaited.get(client):
            state, trouble = wait.doing, wait.trouble
        elif roster.silence(client, now) > SILENT_SECONDS:
            state, trouble = "silent", "silent"
        own = {"id": client, "state": state, "trouble": trouble, "last_heard": last}
        return msgspec.structs.asdict(site) | own | {"silent_seconds": last and clock - last}

    def rank(pair: tuple[str, Site]) -> tuple[bool, bool, str]:
        wait = awaited.get(client := pair[0])
        is_troubled = bool(wait and wait.trouble) or (client not in roster and pair[1].absence != "left")
        return wait is None, not is_troubled, client

    shown = heapq.nsmallest(_MAX_DEVICES, run.monitor.history.sites.items(), key=rank)
    return [device(client, site) for client, site in sorted(shown, key=lambda pair: pair[0])]
