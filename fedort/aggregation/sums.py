"""The sum of a round's updates, folded in as they arrive, so that memory does not grow with the cohort."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np

from fedort.core.arrays import Array
from fedort.core.slices import in_slices
from fedort.rounds.messages import Update

_CHUNK = 2**14  # values at a time: the temporary stays in cache


class Sum:
    """A running weighted sum of updates, in float64 or in the `buffers` that are given.

    While the updates have one scale, the vectors are kept in units of it, which saves multiplying. Scales are
    never divided, so with whole ones the sum is all but exact, whatever order the updates come in.
    """

    def __init__(self, buffers: Mapping[str, Array] | None = None) -> None:
        self._buffers = buffers or {}
        self._clients: list[str] = []
        self._scalars: Counter[str] = Counter()
        self._vectors: dict[str, Array] = {}
        self._unit = 1.0
        self._statistics: list[Array] = []

    def add(self, update: Update) -> None:
        self._clients += update.clients
        self._scalars.update(update.scalars)
        if update.statistics is not None:
            self._statistics = [sum(self._statistics, update.statistics)]
        if not self._vectors:
            self._unit = update.scale
        elif self._unit not in (update.scale, 1):
            for total in self._vectors.values():
                total *= self._unit
            self._unit = 1.0
        factor = 1.0 if update.scale == self._unit else update.scale
        for name, vector in update.vectors.items():
            if is_first := name not in self._vectors:
                self._vectors[name] = self._buffers[name] if self._buffers else np.empty(len(vector))
            in_slices(len(vector), partial(_add, self._vectors[name], vector, None if is_first else factor))

    def result(self) -> Update:
        return Update(
            tuple(self._clients),
            dict(self._scalars),
            self._vectors,
            self._unit,
            statistics=next(iter(self._statistics), None),
        )


def _add(total: Array, vector: Array, factor: float | None, part: slice) -> None:
    """Add a multiple of the vector to this part of the total. With no factor, the vector starts it."""
    total, vector = total[part], vector[part]
    if factor is None:
        total[...] = vector
    elif factor == 1:
        total += vector
    else:
        for at in range(0, len(vector), _CHUNK):
            total[at : at + _CHUNK] += np.multiply(vector[at : at + _CHUNK], factor, dtype=total.dtype)
