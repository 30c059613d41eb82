"""The roster: which clients are connected, judged by their heartbeats. It does no I/O and reads no clock."""

import enum
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field

from fedort.rounds.messages import Participation

HEARTBEAT_SECONDS = 2.0
TAKEOVER_SECONDS = 3 * HEARTBEAT_SECONDS  # of silence, after which a newcomer may have the id
EXPIRY_SECONDS = 30.0  # of silence, after which a client is given up
CALLS_PER_SECOND = 250  # of heartbeats and idle check-ins in all; a larger fleet is asked to call less often
_MAX_RIVALS = 100
_MOST_EXCUSED_SECONDS = 600.0


class Claim(enum.Enum):
    """The outcome of a process's claim to a client id."""

    GRANTED = enum.auto()
    UNDECIDED = enum.auto()  # the id's holder may have died: ask again soon
    TAKEN = enum.auto()


@dataclass
class _Holder:
    instance: str | None  # None for a client that is expected and has not called yet
    heard: float
    slack: float  # how much longer than usual it was told to wait
    excused: float  # the roster's total of excused seconds when it was heard
    rivals: dict[str, float] = field(default_factory=dict)  # when each first asked for this id
    sent: Participation = field(default_factory=Participation)  # by its own count


class Roster:
    """Maps each client id to the one process, or instance, that holds it."""

    def __init__(self, is_unseen: Callable[[str], bool] | None = None) -> None:
        self._is_unseen = is_unseen
        self._holders: dict[str, _Holder] = {}
        self._excused = 0.0

    def __len__(self) -> int:
        return len(self._holders)

    def __contains__(self, client: str) -> bool:
        return client in self._holders

    @property
    def slack(self) -> float:
        """The extra seconds between a client's calls that a fleet of this size is asked to leave."""
        return max(0.0, len(self) / CALLS_PER_SECOND - HEARTBEAT_SECONDS)

    def heard(self, client: str) -> float | None:
        """When the client last called, unless it is only expected to."""
        holder = self._holders.get(client)
        return holder.heard if holder and holder.instance else None

    def silence(self, client: str, now: float) -> float:
        """For how long the client has been silent, apart from the time that it was told to wait."""
        return self._silence(self._holders[client], now)

    def sent(self, client: str) -> Participation:
        """The rounds for which the client says that it has sent an update, whether or not they counted."""
        return self._holders[client].sent

    def note_sent(self, client: str, sent: Participation) -> None:
        self._holders[client].sent = sent

    def clients(self) -> list[str]:
        return sorted(self._holders)

    def training(self) -> Collection[str]:
        """The clients that may be asked to train."""
        is_unseen = self._is_unseen
        return [client for client in self._holders if not is_unseen(client)] if is_unseen else self._holders

    def claim(self, client: str, instance: str, now: float, ended: Container[str] = ()) -> Claim:
        """Claim an id. A second instance is refused only once the first has shown that it is still alive."""
        if self.hear(client, instance, now):
            return Claim.GRANTED
        holder = self._holders.get(client)
        if (
            holder is None
            or holder.instance is None
            or holder.instance in ended
            or self._silence(holder, now) > TAKEOVER_SECONDS
        ):
            self._holders[client] = _Holder(instance, now, self.slack, self._excused)
            return Claim.GRANTED
        if len(holder.rivals) > _MAX_RIVALS:
            holder.rivals.clear()
        if holder.heard > holder.rivals.setdefault(instance, now):
            del holder.rivals[instance]
            return Claim.TAKEN
        return Claim.UNDECIDED

    def hear(self, client: str, instance: str, now: float) -> bool:
        """Note a sign of life. False if this instance does not hold the id."""
        holder = self._holders.get(client)
        if holder is None or holder.instance != instance:
            return False
        holder.heard, holder.slack, holder.excused = now, self.slack, self._excused
        return True

    def expect(self, client: str, now: float) -> None:
        """Give a client that has work waiting the usual time to call."""
        self._holders.setdefault(client, _Holder(None, now, self.slack, self._excused))

    def excuse(self, seconds: float) -> None:
        """Discount these seconds from every client's silence, since the server was too busy to listen."""
        self._excused += seconds

    def silent(self, now: float) -> list[str]:
        """The clients that have been silent for too long."""
        return [
            client for client, holder in self._holders.items() if self._silence(holder, now) > EXPIRY_SECONDS
        ]

    def remove(self, client: str) -> None:
        self._holders.pop(client, None)

    def _silence(self, holder: _Holder, now: float) -> float:
        return (
            now - holder.heard - 3 * holder.slack - min(self._excused - holder.excused, _MOST_EXCUSED_SECONDS)
        )
