"""Randomness as a function of (seed, purpose, ...), so that no draw depends on an earlier one."""

import hashlib
import json
import random
from collections.abc import Iterator

import numpy as np

from fedort.core.arrays import Array


def derive(seed: int | str | None, *labels: str | int) -> int:
    """Derive an independent 64-bit seed from a seed and a list of labels."""
    text = json.dumps([seed, *labels], separators=(",", ":"), default=int)  # NumPy's integers
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def generator(seed: int, *labels: str | int) -> np.random.Generator:
    """A NumPy generator seeded by `derive`."""
    return np.random.default_rng(derive(seed, *labels))


def permutation(count: int, seed: int, *labels: str | int) -> Array:
    """A random permutation, made from raw bits, since only those stay the same between NumPy's versions."""
    return np.argsort(np.random.PCG64(derive(seed, *labels)).random_raw(count), kind="stable")


def chance(seed: int, *labels: str | int) -> float:
    """One uniform draw from [0, 1)."""
    return (derive(seed, *labels) >> 11) / 2**53


def lazy_shuffle(count: int, seed: int, *labels: str | int) -> Iterator[int]:
    """Yield a Fisher-Yates shuffle of range(count). Time and memory grow only with the items taken."""
    uniform, moved = random.Random(derive(seed, *labels)).random, dict[int, int]()
    for at in range(count):
        pick = at + int(uniform() * (count - at))
        yield moved.get(pick, pick)
        moved[pick] = moved.pop(at, at)
