"""The codecs. Each turns a vector into a few arrays, whose types and lengths follow from its size alone."""

import math
from typing import Protocol

import numpy as np

from fedort.config.settings import Compression
from fedort.core.arrays import Array

Parts = list[Array]
PartSizes = list[tuple[str, int]]  # each part's type and length

_CACHED = 2**16
_BLOCK = 1024  # int8 values that share a scale
_HALF_TOP = 15  # the largest value is scaled to just below 2**15, so that few others are subnormal


class Codec(Protocol):
    """Encodes a vector as parts. The first is float32, and the decoded vector is proportional to it."""

    def layout(self, size: int) -> PartSizes: ...

    def encode(self, vector: Array, seed: int) -> Parts: ...

    def decode(self, parts: Parts, size: int) -> Array: ...

    def largest(self, parts: Parts, size: int) -> float:
        """A bound on the decoded magnitudes. It is not finite if they are not, or cannot be decoded."""
        ...


def make_codec(compression: Compression) -> Codec:
    if compression.kind == "top-k":
        return TopK(compression.resolved().fraction or 1)
    codecs: dict[str, Codec] = {"none": Exact(), "fp16": Half(), "int8": Int8()}
    return codecs[compression.kind]


def magnitude(values: Array) -> float:
    """The largest absolute value, or NaN if any is."""
    blocks = np.split(values, range(_CACHED, len(values), _CACHED))  # so that the second pass costs little
    return float(np.max([(block.max(initial=0), -block.min(initial=0)) for block in blocks]))


class Exact:
    """No compression: the float32 values as they are."""

    def layout(self, size: int) -> PartSizes:
        return [("<f4", size)]

    def encode(self, vector: Array, seed: int) -> Parts:
        return [vector]

    def decode(self, parts: Parts, size: int) -> Array:
        return parts[0]

    def largest(self, parts: Parts, size: int) -> float:
        return magnitude(parts[0])


class Half:
    """IEEE half precision, under one power of two that keeps it from overflowing."""

    def layout(self, size: int) -> PartSizes:
        return [("<f4", 1), ("<f2", size)]

    def encode(self, vector: Array, seed: int) -> Parts:
        scale = np.float32(2.0 ** max(-126, math.frexp(magnitude(vector))[1] - _HALF_TOP))
        return [np.array([scale]), (vector / scale).astype(np.float16)]

    def decode(self, parts: Parts, size: int) -> Array:
        return np.multiply(parts[1], parts[0], dtype=np.float32)

    def largest(self, parts: Parts, size: int) -> float:
        # Without their signs, halves are in the order of their bits, which compare far more quickly.
        top = (parts[1].view("<u2") & 0x7FFF).max(initial=0).view(np.float16)
        return abs(float(parts[0][0])) * float(top)


class Int8:
    """8-bit quantization in blocks, with stochastic rounding so that it is unbiased. Alistarh et al. 2017."""

    def layout(self, size: int) -> PartSizes:
        return [("<f4", -(-size // _BLOCK)), ("i1", size)]

    def encode(self, vector: Array, seed: int) -> Parts:
        blocks = _in_blocks(vector)
        scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
        np.divide(blocks, scales, out=blocks, where=scales > 0)
        # NumPy keeps only its raw streams fixed between versions.
        draws = np.random.PCG64(seed).random_raw(blocks.size // 4).astype("<u8").view("<u2")
        blocks += (draws.reshape(blocks.shape) + np.float32(0.5)) * np.float32(2**-16)
        return [scales.ravel(), np.floor(blocks).clip(-127, 127).astype(np.int8).ravel()[: len(vector)]]

    def decode(self, parts: Parts, size: int) -> Array:
        blocks = _in_blocks(parts[1])
        blocks *= parts[0][:, None]
        return blocks.ravel()[:size]

    def largest(self, parts: Parts, size: int) -> float:
        return 128 * magnitude(parts[0])


class TopK:
    """Top-k sparsification: the largest values as halves, and their indices in about ten bits each.

    An index's low byte is sent as it is, and the rest of it in unary (Elias–Fano).
    """

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def layout(self, size: int) -> PartSizes:
        kept = self._kept(size)
        return [*Half().layout(kept), ("u1", kept), ("u1", (kept + (size >> 8) + 7) // 8)]

    def encode(self, vector: Array, seed: int) -> Parts:
        kept = self._kept(len(vector))
        places = _largest_places(np.abs(vector), kept)
        marks = np.zeros(kept + (len(vector) >> 8), bool)
        marks[(places >> 8) + np.arange(kept)] = True
        low, high = places.astype(np.uint8), np.packbits(marks, bitorder="little")
        return [*Half().encode(vector[places], seed), low, high]

    def decode(self, parts: Parts, size: int) -> Array:
        vector = np.zeros(size, np.float32)
        vector[self._places(parts)] = Half().decode(parts, size)
        return vector

    def largest(self, parts: Parts, size: int) -> float:
        if np.bitwise_count(parts[3]).sum() != len(parts[2]) or self._places(parts).max(initial=-1) >= size:
            return math.nan
        return Half().largest(parts, size)

    def _kept(self, size: int) -> int:
        return min(size, max(1, round(self._fraction * size)))

    @staticmethod
    def _places(parts: Parts) -> Array:
        marks = np.flatnonzero(np.unpackbits(parts[3], bitorder="little"))
        return np.asarray((marks - np.arange(len(marks))) << 8 | parts[2])


def _in_blocks(values: Array) -> Array:
    blocks = np.zeros((-(-len(values) // _BLOCK), _BLOCK), np.float32)
    blocks.ravel()[: len(values)] = values
    return blocks


def _largest_places(sizes: Array, count: int) -> Array:
    """The sorted indices of the largest values. Ties go to the earlier, so all machines agree."""
    if not count:
        return np.empty(0, np.int64)
    least = np.partition(sizes, -count)[-count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
