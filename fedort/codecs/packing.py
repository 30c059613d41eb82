"""Packs named vectors into one run of bytes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedort.codecs.forms import Exact, Parts, magnitude, make_codec
from fedort.config.settings import Compression
from fedort.core.arrays import Array


class Packing:
    """The byte layout of named vectors under a codec.

    In each vector, the first `changes` values go through the codec. BatchNorm's statistics do not, and nor do
    the vectors that `exact` names.
    """

    def __init__(
        self, compression: Compression, sizes: Mapping[str, int], changes: int, exact: Collection[str] = ()
    ) -> None:
        self.kind, self.sizes = compression.kind, sizes
        self.changes = {name: 0 if name in exact else changes for name in sizes}
        self._codecs = {name: Exact() if name in exact else make_codec(compression) for name in sizes}
        self.is_exact = self.kind == "none"
        self._layouts = {
            name: [*self._codecs[name].layout(n), ("<f4", sizes[name] - n)]
            for name, n in self.changes.items()
        }
        self.nbytes = sum(np.dtype(kind).itemsize * n for each in self._layouts.values() for kind, n in each)

    def encode(self, name: str, vector: Array, seed: int = 0) -> Parts:
        changes = self.changes[name]
        return [*self._codecs[name].encode(vector[:changes], seed), vector[changes:]]

    def decode(self, name: str, parts: Parts) -> Array:
        changes = self._codecs[name].decode(parts[:-1], self.changes[name])
        return np.concatenate([changes, parts[-1]]) if len(parts[-1]) else changes

    def unpack(self, content: Any) -> dict[str, Array]:
        return {name: self.decode(name, parts) for name, parts in self._parts(content)}

    def largest_change(self, content: Any) -> float:
        """A bound on the first vector's changes, or NaN if any value would not decode to a finite one."""
        bounds = [
            (self._codecs[name].largest(parts[:-1], self.changes[name]), magnitude(parts[-1]))
            for name, parts in self._parts(content)
        ]
        return 0 if not bounds else bounds[0][0] if np.isfinite(bounds).all() else np.nan

    def _parts(self, content: Any) -> Iterator[tuple[str, Parts]]:
        offset = 0
        for name, layout in self._layouts.items():
            parts = []
            for kind, count in layout:
                parts.append(np.frombuffer(content, kind, count, offset))
                offset += parts[-1].nbytes
            yield name, parts


def as_bytes(parts: Sequence[Array]) -> memoryview:
    """Concatenate arrays as little-endian bytes. A single one is not copied."""
    pieces = [np.ascontiguousarray(p, p.dtype.newbyteorder("<")).view(np.uint8) for p in parts if len(p)]
    return (pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])).data
