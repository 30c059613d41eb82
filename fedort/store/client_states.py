"""What clients keep from round to round: personal parameters and control variates.

A new state is written beside the last one that counted. Whether it counts too is known only once its round
is committed, so a reader says up to which round states are valid, and nothing is ever rolled back.
"""

import hashlib
import shutil
from pathlib import Path

from fedort.core.files import sync
from fedort.core.messages import State
from fedort.store.tensors import numbered, numbers_in, read_tensors, write_tensors


class ClientStates:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rounds(self, client: str) -> list[int]:
        return numbers_in(self._home(client))

    def read(self, client: str, valid_up_to: int) -> State:
        number = self._newest(client, valid_up_to)
        return read_tensors(numbered(self._home(client), number), "client's state")[0] if number else {}

    def write(self, client: str, number: int, state: State, valid_up_to: int) -> None:
        home, valid = self._home(client), self._newest(client, valid_up_to)
        if not home.is_dir():
            home.mkdir(parents=True)
            sync(self.folder)
        for other in set(self.rounds(client)) - {valid}:
            numbered(home, other).unlink()
        write_tensors(numbered(home, number), state, {"client": client})

    def remove(self, client: str) -> None:
        shutil.rmtree(self._home(client), ignore_errors=True)

    def _newest(self, client: str, up_to: int) -> int:
        return max((number for number in self.rounds(client) if number <= up_to), default=0)

    def _home(self, client: str) -> Path:
        return self.folder / hashlib.sha256(client.encode()).hexdigest()[:32]  # an id can be any text
