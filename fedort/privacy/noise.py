"""Random draws for privacy: secret ones for a deployment, and repeatable ones for a simulation."""

import math
import ssl
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedort.core.arrays import Array
from fedort.core.randomness import generator

SEEDED_NOISE = "a simulation's noise comes from the seed, so its results are not private"
LARGEST_DRAW = 12.0  # deviations, which no source will pass in any lifetime
_AT_A_TIME = 2**14  # values, so that the temporaries stay in cache


class Noise(Protocol):
    """A source of random draws. The labels say what they are for, and select a seeded source's stream."""

    def __call__(self, count: int, *labels: str | int) -> Array:
        """Draw standard normal values."""
        ...

    def uniform(self, count: int, *labels: str | int) -> Array:
        """Draw values above 0 and up to 1."""
        ...


class SecretNoise:
    """Draws from OpenSSL's cryptographic generator, which the operating system seeds."""

    def __call__(self, count: int, *labels: str | int) -> Array:
        draws, done = np.empty(count), 0
        while done < count:  # Marsaglia's polar method, which needs no slow sines
            points = _secret_words(2 * min(_AT_A_TIME, count - done + 8)).view(np.int64).reshape(2, -1) + 0.5
            points *= 2.0**-63
            squares = np.einsum("ij,ij->j", points, points)
            points, squares = points.compress(inside := squares < 1, axis=1), squares.compress(inside)
            new = (points * np.sqrt(-2 * np.log(squares) / squares)).ravel()[: count - done]
            draws[done : (done := done + len(new))] = new
        return draws

    def uniform(self, count: int, *labels: str | int) -> Array:
        return np.asarray((_secret_words(count) + 0.5) * 2.0**-64)


secret_noise = SecretNoise()


@dataclass(frozen=True)
class SeededNoise:
    """Repeatable noise for simulations. Anyone who knows the seed can subtract it, so it is not private."""

    seed: int

    def __call__(self, count: int, *labels: str | int) -> Array:
        return generator(self.seed, "privacy", *labels).standard_normal(count)

    def uniform(self, count: int, *labels: str | int) -> Array:
        return 1 - generator(self.seed, "privacy", "uniform", *labels).random(count)


def discrete_gaussian(noise: Noise, deviation: float, count: int, *labels: str | int) -> Array:
    """Whole numbers n with chances ∝ exp(−n²/2σ²), by rejection from a discrete Laplace distribution.

    That is Algorithm 3 of Canonne, Kamath and Steinke 2020, with its coins tossed in float64.
    """
    draws, done, scale, attempt = np.empty(count), 0, math.floor(deviation) + 1, 0
    while done < count:
        size, attempt = min(_AT_A_TIME, 2 * (count - done) + 8), attempt + 1
        up, down, coin = -np.log(noise.uniform(3 * size, *labels, attempt).reshape(3, -1))
        laplace = np.floor(scale * up) - np.floor(scale * down)
        is_kept = 2 * deviation**2 * coin >= (np.abs(laplace) - deviation**2 / scale) ** 2
        new = laplace.compress(is_kept)[: count - done]
        draws[done : (done := done + len(new))] = new
    return draws


def poisson_sample(noise: Noise, population: int, rate: float, *labels: str | int) -> Array:
    """The numbers below `population` that a coin with this chance picks, each on its own.

    It draws the gaps between them, so a large population costs nothing.
    """
    if rate >= 1:
        return np.arange(population)
    picked, size = np.array([-1.0]), math.ceil(1.25 * rate * population) + 16
    while picked[-1] < population:
        gaps = 1 + np.floor(np.log(noise.uniform(size, *labels, len(picked))) / math.log1p(-rate))
        picked = np.concatenate([picked, picked[-1] + np.cumsum(gaps)])
    return picked[picked < population][1:].astype(np.int64)


def _secret_words(count: int) -> Array:
    return np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64)
