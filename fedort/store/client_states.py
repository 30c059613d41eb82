"""What clients keep from round to round: personal parameters, an algorithm's variables and residuals.

A new state is written beside the last few that counted. Whether it counts too is known only once its round
is committed, so a reader says up to which round states are valid. The older ones let a run go back, after a
rollback or the loss of its newest checkpoint.
"""

import hashlib
import shutil
from pathlib import Path

from fedort.core.files import remove
from fedort.core.system import system
from fedort.rounds.messages import State
from fedort.store.tensors import numbered, numbers_in, read_tensors, write_tensors


class ClientStates:
    """A folder with a subfolder for each client, and in that a file for each stored round."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def home(self, client: str) -> Path:
        return self.folder / hashlib.sha256(client.encode()).hexdigest()[:32]  # an id can be any text

    def path(self, client: str, number: int) -> Path:
        return numbered(self.home(client), number)

    def rounds(self, client: str) -> list[int]:
        return numbers_in(self.home(client))

    def read(self, client: str, valid_up_to: int, counted: int = 0) -> State:
        """The newest valid state, or else an empty one. That of round `counted`, if given, must be there."""
        valid = [counted] if counted else self._valid(client, valid_up_to)
        return self.read_round(client, valid[-1]) if valid else {}

    def read_round(self, client: str, number: int) -> State:
        return read_tensors(self.path(client, number), "client's state")[0]

    def write(self, client: str, number: int, state: State, valid_up_to: int, keep: int = 0) -> None:
        """Write a new state, and delete all others but the last `keep` valid ones, or at least two."""
        for other in set(self.rounds(client)).difference(self._valid(client, valid_up_to)[-max(2, keep) :]):
            remove(self.path(client, other))
        self.add(client, number, state)

    def add(self, client: str, number: int, state: State) -> None:
        """Write a state, and leave the client's others as they are."""
        if not self.home(client).is_dir():
            self.home(client).mkdir(parents=True)
            system.sync(self.folder)
        write_tensors(self.path(client, number), state, {"client": client})

    def remove(self, client: str) -> None:
        shutil.rmtree(self.home(client), ignore_errors=True)

    def _valid(self, client: str, up_to: int) -> list[int]:
        return [number for number in self.rounds(client) if number <= up_to]
