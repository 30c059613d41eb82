"""fedort's client, sending a constant update without training. Usage: fedort_client.py ADDRESS ID"""

import logging
import sys
from functools import cache
from unittest.mock import patch

import numpy as np

import fedort
from benchmarks.speed.contenders.job import Job
from fedort.rounds.messages import State

FEATURES = 10
CHANGE = 0.5  # if the weights stayed the same, a client would not download them again


@cache
def change() -> np.ndarray:
    return np.full(Job.given().megabytes * 250_000, CHANGE, np.float32)


def fit(*_: object) -> tuple[dict[str, np.ndarray], float, State]:
    return {"delta": change()}, 0.0, {}


class Fatal(logging.Handler):
    """Exits on a warning. A client whose update is refused only warns, and would retry for ever."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.exit(record.getMessage())


if __name__ == "__main__":
    address, name = sys.argv[1:]
    logging.getLogger("fedort").addHandler(Fatal(logging.WARNING))
    with patch("fedort.participant.Participant._fit", fit):
        fedort.Client(address, (np.zeros((1, FEATURES)), np.zeros(1, int)), id=name, state_dir=name).run()
