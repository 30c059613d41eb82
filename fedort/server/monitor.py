"""Keeps a served run's history: its sites, failures and traffic. It runs on the event loop."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fedort.core.errors import InputError
from fedort.store.documents import write_document
from fedort.store.journal import Journal
from fedort.store.operations import Incident, Operations, Site, read_operations
from fedort.store.run import OPERATIONS

log = logging.getLogger(__name__)

_MAX_INCIDENTS, _MAX_STARTS, _MAX_SITES = 50, 20, 200_000
_ROUTINE = (
    "outdated",
    "rate",
    "uploads",
    "downloads",
    "idle",
    "overload",
    "challenge",
)  # counted, and not listed
_SAVE_SECONDS, _QUIET_SAVE_SECONDS = 1.0, 60.0
_SAVE_SHARE = 0.02  # of the server's time, at most


class Monitor:
    """Counts what happens, on top of what earlier starts of the server had counted."""

    def __init__(self, earlier: Operations | None = None) -> None:
        self.history = history = earlier or Operations()
        self.calls, self.refusals = Counter(history.calls), Counter(history.refusals)
        self.traffic = Counter({"up": 0, "down": 0} | history.traffic)
        self._has_news = True

    @classmethod
    def resumed(cls, journal: Journal, since: float) -> "Monitor":
        """The monitor of a run that is being opened, by a server that started at `since`."""
        try:
            monitor = cls(read_operations(journal.folder))
        except InputError as error:
            log.warning("%s; the sites' history starts again", error)
            monitor = cls()
        history = monitor.history
        history.round = min(history.round, journal.committed)
        for number in journal.checkpoints.rounds():  # the history is saved less often than rounds are
            if number > history.round:
                with suppress(InputError):
                    monitor.note_cohort(number, journal.checkpoints.facts(number).cohort)
        if since in history.starts:
            monitor.note_incident("start", f"the job was resumed, after round {journal.committed}")
            return monitor
        if history.starts:
            history.restarts += 1
            monitor.note_incident("start", f"the server started again, after round {journal.committed}")
        history.starts = [*history.starts, since][-_MAX_STARTS:]
        return monitor

    def site(self, client: str) -> Site:
        """A site's record, to be changed."""
        self._has_news, sites = True, self.history.sites
        return sites.setdefault(client, Site()) if len(sites) < _MAX_SITES else sites.get(client, Site())

    def note_cohort(self, number: int, cohort: Iterable[str]) -> None:
        if number > self.history.round:
            self.history.round, self._has_news = number, True
            for site in map(self.site, cohort):
                site.counted += 1
                site.invited = max(site.invited, site.counted)

    def note_failure(self, client: str, reason: str, message: str) -> None:
        """A site has failed at its task."""
        site = self.site(client)
        site.failed, site.last_failure = site.failed + 1, message
        self.note_refusal(reason, message, client)

    def note_refusal(self, reason: str, message: str, client: str = "") -> None:
        """Count a refusal, and list it among the incidents unless it is routine."""
        self.refusals[reason] += 1
        if reason not in _ROUTINE:
            self.note_incident(reason, message, client)

    def note_incident(self, reason: str, message: str, client: str = "") -> None:
        """List an incident first. One that is listed already moves there, and is counted."""
        incidents, self._has_news = self.history.incidents, True
        same = next((i for i in incidents if (i.client, i.message) == (client, message)), None)
        incident = Incident(time.time(), client, reason, message, same.count + 1 if same else 1)
        self.history.incidents = [incident, *(i for i in incidents if i is not same)][:_MAX_INCIDENTS]

    async def keep_saving(self, folder: Path, ending: asyncio.Event, refresh: Callable[[], None]) -> None:
        """Save the history now and then, and once more at the `ending`. `refresh` is called before each."""
        saved, pause, is_last = 0.0, 0.0, False
        while not is_last:
            with suppress(TimeoutError):
                await asyncio.wait_for(ending.wait(), pause)
            is_last, began = ending.is_set(), time.monotonic()
            if is_last or self._has_news or began > saved + _QUIET_SAVE_SECONDS:
                refresh()
                with suppress(OSError):  # a full disk ends the run when it next commits
                    await asyncio.to_thread(write_document, folder / OPERATIONS, self._snapshot())
                saved = began
            pause = max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVE_SHARE)

    def _snapshot(self) -> dict[str, Any]:
        self._has_news = False
        counters = {"calls": dict(self.calls), "refusals": dict(self.refusals), "traffic": dict(self.traffic)}
        return dict(msgspec.to_builtins(self.history)) | counters
