"""Carries a dataset's own random augmentation to a worker, which cannot run the dataset's code.

The main process reads the dataset once for each epoch of a task, and the worker gets all those readings.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.dataset import Dataset, Stream
from fedort.data.partition.schemes import held_out_count
from fedort.rounds.messages import Task


def reading_count(task: Task, examples: int) -> int:
    """How many passes a task begins over the data of a client with this many examples."""
    if task.kind != "train":
        return 1
    training = examples - held_out_count(examples, task.holdout)
    return math.ceil(task.local.step_count(training) / math.ceil(training / task.local.batch_size))


@dataclass(frozen=True)
class Readings:
    """The same examples, read several times over."""

    arrays: Mapping[str, Array]  # by reading, and then by example. What never varied has one reading
    source: str
    schema: Schema

    @classmethod
    def of(cls, readings: Sequence[Dataset]) -> Self:
        first, arrays = readings[0], {}
        for name, array in first.arrays.items():
            others = [reading.arrays[name] for reading in readings[1:]]
            if any(other.shape != array.shape for other in others):
                raise InputError(f"{first.source}: {name} must have the same shape each time that it is read")
            is_steady = all(np.array_equal(other, array) for other in others)
            arrays[name] = array[None] if is_steady else np.stack([array, *others])
        return cls(arrays, first.source, first.schema)

    def dataset(self) -> Dataset:
        """A dataset that gives an example's next reading each time that it is taken."""
        steady = {name: array[0] for name, array in self.arrays.items() if len(array) == 1}
        varied = {name: array for name, array in self.arrays.items() if len(array) > 1}
        rows = np.arange(next(iter(self.arrays.values())).shape[1])
        stream = Stream(_InTurn(varied), rows, repeatable=False) if varied else None
        return Dataset(steady, self.source, stream, self.schema)


class _InTurn:
    """Reads rows from each reading in turn, and from the first again after the last."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    @cached_property
    def _taken(self) -> Array:  # made on first use, since an array that Ray has carried is read-only
        return np.zeros(next(iter(self._arrays.values())).shape[1], np.intp)

    def __call__(self, rows: Array) -> dict[str, Array]:
        turns = self._taken[rows]
        self._taken[rows] += 1
        return {name: array[turns % len(array), rows] for name, array in self._arrays.items()}
