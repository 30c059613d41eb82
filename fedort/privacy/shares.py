"""Distributed noise: each device adds a share of a discrete Gaussian (Kairouz, Liu and Steinke 2021).

Values are rounded towards zero onto a grid, so their norm cannot grow and the rounding costs no privacy.
"""

import math

import numpy as np

from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.privacy.noise import LARGEST_DRAW, Noise, discrete_gaussian
from fedort.rounds.messages import Clipping, Shares

# In steps of the grid. From here on, a sum of shares is a discrete Gaussian but for a term of e⁻²⁵⁰⁰.
_LEAST_DEVIATION = 16


def fewest_survivors(experiment: Experiment) -> int:
    """The fewest clients whose sum a round may unmask."""
    cohort = experiment.round.clients or 1
    return experiment.round.min_clients or cohort - math.floor(cohort * experiment.privacy.max_dropout + 1e-9)


def honest_survivors(experiment: Experiment) -> int:
    """How many of those keep their shares from the server."""
    colluding = math.floor((experiment.round.clients or 1) * experiment.privacy.max_colluding + 1e-9)
    if (honest := fewest_survivors(experiment) - colluding) < 1:
        raise InputError(
            f"privacy.max_colluding allows for {colluding} clients, so a sum of round.min_clients might have "
            "no honest share of the noise; raise round.min_clients"
        )
    return honest


def shares_for(experiment: Experiment, clipping: Clipping) -> Shares:
    """The finest grid on which an update is exact in float32, and the cohort's sum fits 32 bits."""
    reach, cohort = clipping.norm + LARGEST_DRAW * clipping.noise, experiment.round.clients or 1
    steps = min(2**24, (2**31 - 1) // cohort)
    shares = Shares(2.0 ** math.ceil(math.log2(reach / steps)), fewest_survivors(experiment))
    check_grid(clipping, shares)
    return shares


def check_grid(clipping: Clipping, shares: Shares) -> None:
    if any(0 < noise < _LEAST_DEVIATION * shares.grid for noise in (clipping.noise, clipping.count_noise)):
        raise InputError(
            "a share of the distributed noise would be too small for the grid of the secure sum; "
            "use more noise, or a smaller cohort"
        )
    if max(clipping.norm, clipping.noise, clipping.count_noise) > 2**53 * shares.grid:
        raise InputError("the grid of the secure sum is too fine for the distributed noise to be drawn on it")


def with_share(values: Array, deviation: float, grid: float, noise: Noise, *labels: str | int) -> Array:
    """The values on the grid, with a share of noise."""
    whole = np.trunc(np.divide(values, grid, dtype=np.float64))
    share = discrete_gaussian(noise, deviation / grid, len(values), *labels) if deviation else 0
    return np.asarray((whole + share) * grid)
