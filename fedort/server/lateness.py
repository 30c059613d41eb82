"""Who a round is waiting for, what each is doing, and for how long: for the log and the status page."""

import heapq
import logging
import math
from dataclasses import dataclass
from typing import Literal

from fedort.core.errors import listing
from fedort.core.text import duration, moment
from fedort.server.lease_manager import LeaseManager
from fedort.server.leases import Lease

log = logging.getLogger(__name__)

SILENT_SECONDS = 10.0  # five missed heartbeats
STALLED_SECONDS = 30.0
_COMPLAINT_SECONDS = 30.0  # that a round may wait before the log says for whom
_MOST_ABSENT = 50

Trouble = Literal["silent", "stalled", "absent"]


@dataclass(frozen=True)
class Awaited:
    """A site that the round is waiting for."""

    client: str
    stage: str  # one of a few fixed phrases
    doing: str  # the same with its details
    seconds: float  # for which the round has waited for it
    trouble: Trouble | None = None

    def __str__(self) -> str:
        return f"{self.client} ({self.doing})"


class Lateness:
    """Follows the round's wait. `stall` says what it lacks, while it cannot go on."""

    def __init__(self, manager: LeaseManager) -> None:
        self._manager = manager
        self.stall = self._advice = ""
        self._stalled_since = math.inf
        self._round, self._patience = -1, _COMPLAINT_SECONDS
        self._named: set[str] = set()  # the ids of the leases whose trouble has been logged

    def note_stall(self, now: float) -> None:
        """Look again at what the round lacks. Call it while the coordinator is not at work."""
        manager = self._manager
        lacking, self._advice = manager.collector.stall(manager.roster)
        self.stall = lacking and f"round {manager.writer.journal.recorded + 1} needs {lacking}"
        self._stalled_since = min(self._stalled_since, now) if lacking else math.inf

    def note_progress(self) -> None:
        self.stall, self._stalled_since = "", math.inf

    def awaited(self, now: float) -> list[Awaited]:
        """Those in trouble come first, and then those who have taken longest."""
        manager = self._manager
        if manager.end is not None:
            return []
        found = [self._of(lease, now) for lease in manager.leases.values() if self._is_awaited(lease)]
        if self.stall:
            absent = (
                (c, site) for c, site in manager.monitor.history.sites.items() if c not in manager.roster
            )
            for client, site in heapq.nlargest(
                _MOST_ABSENT, absent, key=lambda pair: pair[1].last_heard or 0
            ):
                heard = f", last heard {moment(site.last_heard)}" if site.last_heard else ""
                doing = (site.absence or "has not come back") + heard
                found.append(Awaited(client, "absent", doing, now - self._stalled_since, "absent"))
        return sorted(found, key=lambda wait: (wait.trouble is None, -wait.seconds, wait.client))

    def complain(self, now: float) -> None:
        """Log each site's trouble as it begins, and the whole wait at doubling intervals."""
        manager, waits = self._manager, self.awaited(now)
        number = min((lease.task.round for lease in manager.leases.values() if lease.is_awaited), default=0)
        troubled = {manager.leases[w.client].id: w for w in waits if w.trouble in ("silent", "stalled")}
        if new := [wait for key, wait in troubled.items() if key not in self._named]:
            log.warning("round %d is waiting for %s", number, listing(new))
        self._named = set(troubled)

        if manager.newest.round != self._round:
            self._round, self._patience = manager.newest.round, _COMPLAINT_SECONDS
        if now - self._stalled_since > self._patience:
            who = f": {listing(waits)}" if (waits := [w for w in waits if w.trouble == "absent"]) else ""
            log.warning("%s%s; %s", self.stall, who, self._advice)
            self._patience = 2 * (now - self._stalled_since)
        elif (
            not self.stall and (longest := max((wait.seconds for wait in waits), default=0)) > self._patience
        ):
            log.info("round %d has waited %s for %s", number, duration(longest), listing(waits))
            self._patience = 2 * longest

    def _is_awaited(self, lease: Lease) -> bool:
        return lease.is_awaited and lease.client in self._manager.roster

    def _of(self, lease: Lease, now: float) -> Awaited:
        client, roster, seconds = lease.client, self._manager.roster, now - lease.granted
        if roster.silence(client, now) > SILENT_SECONDS:
            silent = duration(now - (roster.heard(client) or lease.granted))
            return Awaited(
                client, lease.stage, f"silent for {silent}, and was {lease.activity}", seconds, "silent"
            )
        if lease.stalled > STALLED_SECONDS:
            doing = f"{lease.activity}, with no progress for {duration(lease.stalled)}"
            return Awaited(client, lease.stage, doing, seconds, "stalled")
        return Awaited(client, lease.stage, lease.activity, seconds)
