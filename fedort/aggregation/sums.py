"""The sum of a round's updates, folded in as they arrive, so that memory does not grow with the cohort."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedort.core.arrays import Array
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

    def add(self, update: Update) -> None:
        self._clients += update.clients
        self._scalars.update(update.scalars)
        if not self._vectors:
            self._unit = update.scale
        elif self._unit not in (update.scale, 1):
            for total in self._vectors.values():
                total *= self._unit
            self._unit = 1.0
        factor = 1.0 if update.scale == self._unit else update.scale
        for name, vector in update.vectors.items():
            if name not in self._vectors:
                self._vectors[name] = self._buffers[name] if self._buffers else np.empty(len(vector))
                self._vectors[name][...] = vector
            elif factor == 1:
                self._vectors[name] += vector
            else:
                total = self._vectors[name]
                for at in range(0, len(vector), _CHUNK):
                    part = slice(at, at + _CHUNK)
                    total[part] += np.multiply(vector[part], factor, dtype=total.dtype)

    def result(self) -> Update:
        return Update(tuple(self._clients), dict(self._scalars), self._vectors, self._unit)
