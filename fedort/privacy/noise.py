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
    """A source of standard normal draws."""

    def __call__(self, count: int, *labels: str | int) -> Array:
        """Draw `count` values. The labels say what they are for, and select a seeded source's stream."""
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
    """Repeatable noise for simulations. Anyone who knows the seed can subtract it, so it is not private."""

    seed: int

    def __call__(self, count: int, *labels: str | int) -> Array:
        return generator(self.seed, "privacy", *labels).standard_normal(count)
