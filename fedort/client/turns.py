"""A device's own count of the rounds that it has taken part in, by which it keeps to a run's limits."""

import msgspec

from fedort.client.sending import Withheld
from fedort.core.system import system
from fedort.rounds.messages import Participation, Task
from fedort.store.client_states import ClientStates
from fedort.store.documents import read_document, write_document
from fedort.store.tensors import FORMAT
from fedort.wire import federation_pb2 as pb


class _Stored(msgspec.Struct):
    count: int
    last_round: int
    format: int = FORMAT


class Turns:
    """Counts each round for which an update leaves the device, since it cannot know which the server used."""

    def __init__(self, states: ClientStates, run: str, client: str) -> None:
        self._path = states.home(f"{run}/{client}/turns").with_suffix(".json")
        stored = read_document(self._path, _Stored, FORMAT, "client state") if self._path.exists() else None
        self.past = Participation(stored.count, stored.last_round) if stored else Participation()

    def check(self, task: Task) -> None:
        """Raise Withheld if the task is beyond its own limits."""
        if task.limits and not task.limits.allow(self.past, task.round):
            taken = f"it has taken part in {self.past.count} rounds, the last being {self.past.last_round}"
            raise Withheld(pb.FAILURE_INELIGIBLE, f"{taken}, so the run's limits keep it out of this one")

    def take(self, task: Task) -> None:
        """Count the task's round durably. Call this before sending."""
        if task.limits and task.round != self.past.last_round:
            if not self._path.parent.is_dir():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                system.sync(self._path.parent.parent)
            write_document(self._path, _Stored(self.past.count + 1, task.round))
            self.past = Participation(self.past.count + 1, task.round)
