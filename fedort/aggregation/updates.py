"""Every update of a round, for reducers that need more than their sum."""

from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.manifest import Manifest
from fedort.rounds.messages import State

_BLOCK_VALUES = 2**21  # over all clients, so a block takes 16 MB


class Updates:
    """A round's update vectors by client, in the order of the ids. They are on disk, so memory stays flat.

    A vector has `size` values: `changes` changes to weights, and then BatchNorm's statistics.
    """

    size: int
    changes: int
    round: int
    manifest: Manifest  # a vector's layout
    weights: Weights  # what the clients started from, in that layout; read-only
    state: State  # the reducer's own: arrays put here are committed with the weights, and come back

    def __init__(self, file: IO[bytes], size: int, changes: int) -> None:
        self.size, self.changes = size, changes
        self._file = file
        self._rows: dict[str, tuple[int, Mapping[str, float]]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, client: str) -> Array:
        return self._read(client, 0, self.size).astype(np.float64)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._rows))

    def examples(self, client: str) -> float:
        """How many examples the client says that it has."""
        return self._rows[client][1]["examples"]

    def loss(self, client: str) -> float:
        """The mean loss over its local batches, as the client reports it."""
        scalars = self._rows[client][1]
        return scalars["loss"] / scalars["seen"]

    def blocks(self) -> Iterator[Array]:
        """The matrix with a row for each client, a few columns at a time."""
        clients, width = list(self), max(1, _BLOCK_VALUES // len(self))
        for at in range(0, max(1, self.size), width):
            count = min(width, self.size - at)
            yield np.array([self._read(client, at, count) for client in clients], np.float64)

    def _append(self, client: str, vector: Array, scalars: Mapping[str, float]) -> None:
        self._file.seek(4 * self.size * len(self._rows))
        self._file.write(vector.astype(np.float32, copy=False).data)
        self._rows[client] = len(self._rows), scalars

    def _read(self, client: str, start: int, count: int) -> Array:
        self._file.seek(4 * (self.size * self._rows[client][0] + start))
        return np.frombuffer(self._file.read(4 * count), np.float32)
