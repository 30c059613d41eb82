"""Standard normal draws: secret ones for a deployment, and repeatable ones for a simulation."""

import os
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedort.core.arrays import Array
from fedort.core.randomness import generator

SEEDED_NOISE = "a simulation's noise comes from the seed, so its results are not private"
LARGEST_DRAW = 12.0  # the secret source cannot pass 9.5, and the seeded one will not in any lifetime
_PAIRS = 2**15  # at a time


class Noise(Protocol):
    def __call__(self, count: int, *labels: str | int) -> Array:
        """The labels say what the draws are for."""
        ...


def secret_noise(count: int, *labels: str | int) -> Array:
    """Box and Muller's transform of the operating system's cryptographic random bytes."""
    draws = np.empty((-(-count // 2), 2))
    for block in np.split(draws, range(_PAIRS, len(draws), _PAIRS)):
        uniform = (np.frombuffer(os.urandom(block.nbytes), np.uint64).reshape(2, -1) + 0.5) / 2.0**64
        radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
        block[:, 0], block[:, 1] = radius * np.cos(angle), radius * np.sin(angle)
    return draws.ravel()[:count]


@dataclass(frozen=True)
class SeededNoise:
    """Anyone who knows the seed can subtract this, so it is not private."""

    seed: int

    def __call__(self, count: int, *labels: str | int) -> Array:
        return generator(self.seed, "privacy", *labels).standard_normal(count)
