"""The SDK's own client, with a constant update for its training. Usage: fedort_client.py ADDRESS ID"""

import sys

import numpy as np

import fedort
from fedort.core.messages import Broadcast, State, Task, Update
from fedort.participant import Participant

FEATURES = 10
CHANGE = 0.5  # if the weights stayed the same, a client would not download them again


class Idle:
    def __init__(self) -> None:
        self.delta = np.empty(0, np.float32)

    def __call__(self, task: Task, given: Broadcast, client: str, *_: object) -> tuple[Update, State]:
        if not len(self.delta):
            self.delta = np.full_like(given["weights"], CHANGE)
        return Update((client,), task.counts(1) | {"loss": 0}, {"delta": self.delta}), {}


if __name__ == "__main__":
    Participant.work = Idle()
    address, name = sys.argv[1:]
    fedort.Client(address, (np.zeros((1, FEATURES)), np.zeros(1, int)), id=name, state_dir=name).run()
