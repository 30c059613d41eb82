"""The Dataset class: examples as arrays that have been checked against a model's signature."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedort.config.settings import PLAIN, Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError

_CHUNK_BYTES = 2**22

Read = Callable[[Array], Mapping[str, Array]]  # the arrays of some rows


@dataclass(frozen=True)
class Stream:
    """Arrays that are not held in memory, but read and checked a batch at a time."""

    read: Read
    rows: Array
    repeatable: bool = True  # False where each reading may differ, as with random augmentation


@dataclass(frozen=True)
class Dataset:
    """One array for each field of a signature, all with one row per example.

    Some of them may be in the stream. Whatever `take` returns has them all in `arrays`.
    """

    arrays: Mapping[str, Array]
    source: str  # for messages
    stream: Stream | None = None
    schema: Schema = PLAIN  # by which it was preprocessed, and by which training augments it

    def __len__(self) -> int:
        return len(self.stream.rows if self.stream else next(iter(self.arrays.values())))

    @staticmethod
    def joined(parts: Sequence["Dataset"]) -> "Dataset | None":
        """The examples of all these, in memory. None if there are none."""
        if not (taken := [part.take(slice(None)) for part in parts if len(part)]):
            return None
        try:
            arrays = {name: np.concatenate([part.arrays[name] for part in taken]) for name in taken[0].arrays}
        except ValueError:
            raise InputError(
                f"{parts[0].source}: its examples cannot be pooled with those of another shape"
            ) from None
        return Dataset(arrays, parts[0].source, schema=parts[0].schema)

    def take(self, rows: Array | slice) -> "Dataset":
        """The given rows, read into memory."""
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        if self.stream:
            arrays.update(self.stream.read(self.stream.rows[rows]))
        return Dataset(arrays, self.source, schema=self.schema)

    def select(self, rows: Array | slice) -> "Dataset":
        """The given rows, without reading any streamed arrays."""
        stream = self.stream and Stream(self.stream.read, self.stream.rows[rows], self.stream.repeatable)
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        return Dataset(arrays, self.source, stream, self.schema)

    def map(self, name: str, change: Callable[[Array], Array]) -> "Dataset":
        """A copy in which a function is applied to one array.

        For a streamed array, that happens on reading.
        """
        if name in self.arrays or (stream := self.stream) is None:
            return replace(self, arrays={**self.arrays, name: change(self.arrays[name])})

        def read(rows: Array) -> Mapping[str, Array]:
            arrays = stream.read(rows)
            return {**arrays, name: change(arrays[name])}

        return replace(self, stream=replace(stream, read=read))

    def chunks(self) -> Iterator["Dataset"]:
        """Yield every example in order, a few megabytes at a time."""
        size = max(1, _CHUNK_BYTES // self._example_bytes())
        return (self.take(slice(at, at + size)) for at in range(0, len(self), size))

    def cached(self, budget: float) -> "Dataset":
        """Read a stream into memory, if it is repeatable and takes no more than `budget` bytes."""
        if not (self.stream and self.stream.repeatable) or len(self) * self._example_bytes() > budget:
            return self
        arrays: dict[str, Array] = {}
        done = 0
        for chunk in self.chunks():
            for name, part in chunk.arrays.items():
                if name not in arrays:
                    arrays[name] = np.empty((len(self), *part.shape[1:]), part.dtype)
                arrays[name][done : done + len(part)] = part
            done += len(chunk)
        return Dataset(arrays, self.source, schema=self.schema)

    def digest(self) -> str:
        """A hash of the values, which is the same whichever file and number format they came in."""
        digests: dict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
        for chunk in self.chunks():
            for name, array in chunk.arrays.items():
                digests[f"{name}{array.shape[1:]}"].update(np.ascontiguousarray(array).data)
        return hashlib.sha256(repr(sorted((k, v.digest()) for k, v in digests.items())).encode()).hexdigest()

    def _example_bytes(self) -> int:
        return max(1, sum(array.nbytes for array in self.take(slice(1)).arrays.values()))
