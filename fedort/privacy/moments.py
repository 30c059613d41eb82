"""The features' means and deviations under differential privacy, from noisy sums of bounded values.

Each value is mapped from its bounds to u in [−1, 1]. One example gives, for each feature, 1 if it has a
value, u, and 2u² − 1. So with d features, it moves the sums by at most √(3d), and so does a client's mean.
"""

import math

import numpy as np

from fedort.core.arrays import Array
from fedort.privacy.noise import Noise
from fedort.rounds.messages import NoisyMoments


def bounded_sums(values: Array, lows: Array, highs: Array) -> Array:
    """The three sums of each feature, from values by example, position and feature. NaN is missing."""
    u = np.clip((2 * values - lows - highs) / (highs - lows), -1, 1)
    return np.array([np.nansum(x, axis=(0, 1)) / u.shape[1] for x in (~np.isnan(u), u, 2 * u * u - 1)])


def with_noise(sums: Array, multiplier: float, noise: Noise, *labels: str | int) -> Array:
    return np.asarray(sums + multiplier * math.sqrt(len(sums)) * noise(len(sums), "moments", *labels))


def estimate(total: Array, terms: NoisyMoments, multiplier: float) -> tuple[Array, Array]:
    """The means and variances, from sums whose noise has this multiplier in all.

    Where the noise drowns a feature, they fall back towards the middle and the width of its bounds.
    """
    deviation, (counts, sums, squares) = multiplier * math.sqrt(len(total)), total.reshape(3, -1)
    counts = np.maximum(counts, max(deviation, 1e-9))
    error = deviation / counts
    means = np.clip(sums / counts / (1 + 3 * error**2), -1, 1)  # a uniform prior has the variance ⅓
    variances = np.clip((squares / counts + 1) / 2 - means**2, error / 2, 1)
    lows, half = np.array(terms.lows), (np.array(terms.highs) - terms.lows) / 2
    return lows + (means + 1) * half, variances * half**2
