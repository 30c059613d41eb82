"""Tracks which clients a round has invited, and how far each has come."""

from collections.abc import Iterable

from fedort.aggregation.schedules import Tally
from fedort.rounds.messages import Task


class Seats:
    """The clients of one attempt at a round: working, arrived, still owing an update, or barred."""

    def __init__(self) -> None:
        self.working: dict[str, Task] = {}  # outlasts a round, when training is asynchronous
        self.clear()

    @property
    def tally(self) -> Tally:
        return Tally(self.invited, len(self.working), len(self.arrived), self.begun)

    def clear(self) -> None:
        """Forget the attempt, apart from the clients that are still working."""
        self.invited, self.begun = 0, False
        self.arrived: dict[str, Task] = {}
        self.owed: set[str] = set()  # those who have arrived, and whose updates are not summed yet
        self.barred: set[str] = set()

    def is_free(self, client: str) -> bool:
        return client not in self.working and client not in self.arrived and client not in self.barred

    def invite(self, task: Task, clients: tuple[str, ...]) -> None:
        self.invited, self.begun = self.invited + len(clients), True
        self.working |= dict.fromkeys(clients, task)

    def arrive(self, clients: Iterable[str]) -> None:
        for client in clients:
            self.arrived[client] = self.working.pop(client)
            self.owed.add(client)

    def unseat(self, task: Task, client: str, is_open: bool) -> bool:
        """Drop a client's task, and return whether it was outstanding.

        Once the round has closed, a client that has arrived keeps its seat, since the collection counts on
        it.
        """
        if self.working.get(client) == task:
            del self.working[client]
        elif client not in self.owed or self.arrived[client] != task:
            return False
        elif is_open:
            self.vacate(client)
        return True

    def vacate(self, client: str) -> None:
        """Remove a client that has arrived, but whose update will not be summed."""
        self.owed.remove(client)
        del self.arrived[client]

    def revoke(self, before_round: float) -> tuple[str, ...]:
        """Cancel the unfinished tasks of rounds before `before_round`, and return their clients."""
        clients = tuple(client for client, task in self.working.items() if task.round < before_round)
        for client in clients:
            del self.working[client]
        return clients
