"""A served run's operations.json: each site's history, the failures, the traffic and the server's starts."""

from pathlib import Path

import msgspec

from fedort.store.documents import read_document
from fedort.store.run import FORMAT, OPERATIONS


class Site(msgspec.Struct, gc=False):
    """One site's history in a run. Times are in seconds since 1970."""

    invited: int = 0  # to train, counting each attempt at a round
    counted: int = 0
    late: int = 0  # for a deadline, or for a round that had enough updates without it
    failed: int = 0
    last_failure: str = ""
    last_heard: float | None = None
    absence: str = ""  # why it is not connected, if that is known
    expiry: float | None = None  # of its credential


class Incident(msgspec.Struct):
    """A failure, and the time at which it last happened."""

    time: float
    client: str
    reason: str  # one of a few fixed words
    message: str
    count: int = 1


class Operations(msgspec.Struct):
    """What a server has seen during a run. None of it affects the result."""

    format: int = FORMAT
    round: int = 0  # the last whose cohort is in `counted`
    sites: dict[str, Site] = {}
    incidents: list[Incident] = []  # the newest first
    starts: list[float] = []  # the latest of the server's
    restarts: int = 0
    calls: dict[str, int] = {}
    refusals: dict[str, int] = {}
    traffic: dict[str, int] = {}


def read_operations(folder: Path) -> Operations:
    path = folder / OPERATIONS
    return read_document(path, Operations, FORMAT, "run") if path.exists() else Operations()
