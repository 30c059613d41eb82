"""Schedules: how many clients to invite, and when a round is complete.

Synchronous and asynchronous training differ in nothing else.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Tally(NamedTuple):
    """The counts of a round's clients, from which a schedule decides."""

    invited: int  # in this attempt at it
    working: int
    arrived: int
    begun: bool


@dataclass(frozen=True)
class Synchronous:
    """Invite `invitations` clients, and take the first `goal` updates. At least `quorum` must come."""

    goal: int
    quorum: int
    invitations: int
    deadline: float = math.inf
    max_staleness: float = 0

    @property
    def least_to_start(self) -> int:
        return self.quorum

    def open_seats(self, tally: Tally) -> int:
        """How many more to invite. A lost client is replaced only if the quorum needs it."""
        return max(0, self.invitations - tally.invited, self.quorum - tally.working - tally.arrived)

    def is_complete(self, tally: Tally) -> bool:
        return tally.arrived >= (self.goal if tally.working else self.quorum)


@dataclass(frozen=True)
class Asynchronous:
    """Keep `concurrency` clients at work, and take a step with every `goal` updates."""

    goal: int
    concurrency: int
    max_staleness: float = math.inf
    deadline: float = math.inf
    least_to_start: int = 1

    @property
    def quorum(self) -> int:
        return self.goal

    def open_seats(self, tally: Tally) -> int:
        return self.concurrency - tally.working

    def is_complete(self, tally: Tally) -> bool:
        return tally.arrived >= self.goal


@dataclass(frozen=True)
class Poisson:
    """Draw each client independently, `goal` of them on average, and take whatever comes, even nothing."""

    goal: int
    deadline: float = math.inf
    max_staleness: float = 0
    least_to_start: int = 0
    quorum: int = 0

    def open_seats(self, tally: Tally) -> int:
        return 0 if tally.begun else self.goal

    def is_complete(self, tally: Tally) -> bool:
        return tally.begun and not tally.working


Schedule = Synchronous | Asynchronous | Poisson
