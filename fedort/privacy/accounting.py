"""Privacy accounting with dp-accounting: exact without sampling, by privacy-loss distributions with it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from fedort.core.extras import require

_BUCKETS = 10_000  # over the range of one release's privacy loss. Fewer would only overstate ε
_MOST_BUCKETS = 200_000  # for the widest of several kinds of release
_DIGITS = 4  # of a calibrated noise multiplier
_LEAST_NOISE = 0.01  # below which ε is in the thousands, and sampling is given no credit
_ORDERS = 1 + np.geomspace(1e-2, 1e5, 1000)  # of Rényi divergence, among which the best is taken
ROUNDING = 1 + 1e-4  # by which two machines' figures for one ε may differ


class Gaussian(NamedTuple):
    """So many releases of the Gaussian mechanism, each on a Poisson sample."""

    noise_multiplier: float
    sampling_rate: float = 1.0
    releases: int = 1


def accountant() -> Any:
    """Import dp-accounting, or say which extra provides it."""
    return require("dp_accounting", "privacy", "differential privacy")


def epsilon(events: Iterable[Gaussian], delta: float) -> float:
    """The ε at `delta` of all these releases together."""
    counts, events = Counter[tuple[float, float]](), [event for event in events if event.releases]
    is_faint = any(event.noise_multiplier < _LEAST_NOISE for event in events)
    for multiplier, rate, releases in events:
        counts[multiplier, 1 if is_faint else rate] += releases
    return _epsilon(tuple(Gaussian(*kind, count) for kind, count in sorted(counts.items())), delta)


def rho(events: Iterable[Gaussian]) -> float:
    """Their ρ in zero-concentrated differential privacy, with no credit for sampling."""
    return sum(count / (2 * z**2) if z else math.inf for z, _, count in events if count)


def concentrated_epsilon(events: Iterable[Gaussian], delta: float) -> float:
    """The ε that follows from their ρ alone, which is all that is proved of integer noise."""
    if (total := rho(events)) in (0, math.inf):
        return total
    return float(accountant().rdp.compute_epsilon(_ORDERS, total * _ORDERS, delta)[0])


def calibrate(spent: Callable[[float], float], budget: float, guess: float = 1.0) -> float:
    """The least noise multiplier, to four digits, for which `spent` is within the budget. One must exist."""
    from scipy import optimize  # which comes with dp-accounting

    @cache
    def excess(log_multiplier: float) -> float:
        return math.log(max(spent(math.exp(log_multiplier)) / budget, 1e-9))

    low = high = math.log(guess)
    while excess(high) > 0:
        low, high = high, high + 0.5
    while excess(low) <= 0:
        low, high = low - 0.5, low
    found = short(math.exp(optimize.brentq(excess, low, high, xtol=2e-5)))
    while spent(found) > budget:
        found = short(found + 10 ** (math.floor(math.log10(found)) + 1 - _DIGITS))
    return found


def single_multiplier(budget: float, delta: float) -> float:
    """The noise multiplier with which one release spends this budget."""
    return float(accountant().get_sigma_gaussian(budget, delta))


def short(number: float) -> float:
    return float(f"{number:.{_DIGITS}g}")


@lru_cache(maxsize=256)
def _epsilon(events: tuple[Gaussian, ...], delta: float) -> float:
    sampled = [event for event in events if event.sampling_rate < 1]
    if (whole := rho(event for event in events if event.sampling_rate >= 1)) == math.inf:
        return math.inf
    joined = [Gaussian((2 * whole) ** -0.5)] if whole else []  # Gaussians compose to a Gaussian
    if not sampled:
        return float(accountant().get_epsilon_gaussian(joined[0].noise_multiplier, delta)) if joined else 0.0
    reaches = [_reach(z, rate) for z, rate, _ in sampled + joined]
    interval = max(min(reaches) / _BUCKETS, max(reaches) / _MOST_BUCKETS)
    losses = (_one_release(z, rate, interval).self_compose(count) for z, rate, count in sampled + joined)
    return float(reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(delta))


def _reach(noise_multiplier: float, sampling_rate: float) -> float:
    """One release's privacy loss, ten deviations out."""
    unsampled = 10 / noise_multiplier + 0.5 / noise_multiplier**2
    if sampling_rate >= 1:
        return unsampled
    return float(np.logaddexp(math.log1p(-sampling_rate), math.log(sampling_rate) + unsampled))


@lru_cache(maxsize=32)
def _one_release(noise_multiplier: float, sampling_rate: float, interval: float) -> Any:
    return accountant().pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier, sampling_prob=sampling_rate, value_discretization_interval=interval
    )
