"""Privacy accounting with dp-accounting: exact without sampling, by privacy-loss distributions with it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fedort.core.extras import require

_BUCKETS = 10_000  # over the range of one round's privacy loss. Fewer would only overstate ε
_DIGITS = 4  # of a calibrated noise multiplier
_LEAST_NOISE = 0.01  # below which ε is in the thousands, and sampling is given no credit


def accountant() -> Any:
    """Import dp-accounting, or say which extra provides it."""
    return require("dp_accounting", "privacy", "differential privacy")


@lru_cache(maxsize=4)
def epsilon(noise_multiplier: float, sampling_rate: float, releases: int, delta: float) -> float:
    """The ε at `delta` of that many releases of the sampled Gaussian mechanism."""
    if not noise_multiplier:
        return math.inf
    if sampling_rate == 1 or noise_multiplier < _LEAST_NOISE:  # Gaussians compose to a Gaussian
        return float(accountant().get_epsilon_gaussian(noise_multiplier / math.sqrt(releases), delta))
    losses = _one_round(noise_multiplier, sampling_rate).self_compose(releases)
    return float(losses.get_epsilon_for_delta(delta))


def calibrate(
    budget: float,
    sampling_rate: float,
    releases: int,
    delta: float,
    effective: Callable[[float], float] = float,
) -> float:
    """The least noise multiplier, to four digits, that stays within the budget.

    `effective` gives the multiplier that the accountant may count on, if that is less than the nominal one.
    """

    def is_enough(multiplier: float) -> bool:
        return epsilon(effective(multiplier), sampling_rate, releases, delta) <= budget

    high = 1.001 * accountant().get_sigma_gaussian(budget, delta) * math.sqrt(releases)
    while not is_enough(high):
        high *= 2
    low = high * sampling_rate / 2
    while is_enough(low):
        low, high = low / 2, low
    while low < (middle := _short(math.sqrt(low * high))) < high:
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return float(high)


def _short(number: float) -> float:
    return float(f"{number:.{_DIGITS}g}")


@lru_cache(maxsize=1)
def _one_round(noise_multiplier: float, sampling_rate: float) -> Any:
    unsampled = 10 / noise_multiplier + 0.5 / noise_multiplier**2  # the loss, ten deviations out
    reach = np.logaddexp(math.log1p(-sampling_rate), math.log(sampling_rate) + unsampled)
    return accountant().pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier, sampling_prob=sampling_rate, value_discretization_interval=float(reach) / _BUCKETS
    )
