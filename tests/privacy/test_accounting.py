import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy import stats

from fedort.privacy import accounting
from fedort.privacy.noise import secret_noise


@pytest.mark.parametrize(("noise", "rate", "rounds"), [(5, 1, 30), (1.1, 0.1, 100), (0.8, 0.002, 2000)])
def test_epsilon_is_what_the_library_gives(noise, rate, rounds):
    event = (
        dp.GaussianDpEvent(noise) if rate == 1 else dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    )
    direct = dp.pld.PLDAccountant().compose(event, rounds).get_epsilon(1e-6)
    assert accounting.epsilon(noise, rate, rounds, 1e-6) == pytest.approx(direct, rel=1e-3)


def test_without_sampling_epsilon_solves_the_gaussian_mechanisms_equation():
    """Balle and Wang 2018, Theorem 8."""
    spent, sigma = accounting.epsilon(4, 1, 9, 1e-5), 4 / 3
    tails = stats.norm.cdf([0.5 / sigma - spent * sigma, -0.5 / sigma - spent * sigma])
    assert tails[0] - math.exp(spent) * tails[1] == pytest.approx(1e-5, rel=1e-6)


@pytest.mark.parametrize(
    ("budget", "rate", "rounds"), [(2, 1, 1), (0.01, 1, 5000), (500, 1, 3), (8, 0.1, 50)]
)
def test_calibration_gives_the_least_noise_within_the_budget(budget, rate, rounds):
    noise = accounting.calibrate(budget, rate, rounds, 1e-5)
    assert (
        accounting.epsilon(noise, rate, rounds, 1e-5)
        <= budget
        < accounting.epsilon(0.997 * noise, rate, rounds, 1e-5)
    )


def test_secret_noise_is_standard_normal_and_never_repeats():
    first, second = secret_noise(300_001, "sum", 1), secret_noise(300_001, "sum", 1)
    assert len(np.unique(np.concatenate([first, second]))) > 600_000
    assert stats.kstest(first, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first[:-1:2], first[1::2])[0, 1]) < 6.5 / np.sqrt(150_000)
