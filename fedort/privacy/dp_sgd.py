"""The noise and the accounts of one site's DP-SGD (Abadi et al. 2016), which follow from its size."""

from functools import lru_cache

from fedort.core.errors import InputError
from fedort.privacy import accounting
from fedort.privacy.accounting import ROUNDING, Gaussian
from fedort.rounds.messages import DpSgd


@lru_cache(maxsize=1024)
def one_round(terms: DpSgd, batch_size: int, examples: int, steps: int) -> Gaussian:
    """What a site releases in one round, with the multiplier calibrated for it if the terms give none."""
    rate = min(1.0, batch_size / examples)

    def over(rounds: int, multiplier: float) -> float:
        return spent(terms, Gaussian(multiplier, rate, steps), rounds)

    if (multiplier := terms.noise_multiplier) is None:
        if terms.epsilon is None or over(0, 1) >= terms.epsilon:
            raise InputError("the task leaves no ε to calibrate its noise for")
        guess = (
            rate * (steps * terms.rounds) ** 0.5 * accounting.single_multiplier(terms.epsilon, terms.delta)
        )
        multiplier = accounting.calibrate(lambda z: over(terms.rounds, z), terms.epsilon, max(1.0, guess))
    elif terms.epsilon and (first := over(1, multiplier)) > terms.epsilon * ROUNDING:
        raise InputError(
            f"one round would bring ε to {first:.4g} for a site with {examples} examples, and "
            f"privacy.epsilon is {terms.epsilon:g}; unset noise_multiplier, and each site calibrates its own"
        )
    return Gaussian(multiplier, rate, steps)


def spent(terms: DpSgd, each: Gaussian, rounds: int) -> float:
    """The ε of so many rounds like this one, with any measuring of the features."""
    measuring = [] if terms.statistics is None else [Gaussian(terms.statistics)]
    return accounting.epsilon([each._replace(releases=each.releases * rounds), *measuring], terms.delta)
