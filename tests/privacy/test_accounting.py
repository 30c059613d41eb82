import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy import stats

from fedort.privacy import accounting
from fedort.privacy.accounting import Gaussian
from fedort.privacy.noise import SeededNoise, discrete_gaussian, poisson_sample, secret_noise


@pytest.mark.parametrize(("noise", "rate", "rounds"), [(5, 1, 30), (1.1, 0.1, 100), (0.8, 0.002, 2000)])
def test_epsilon_is_what_the_library_gives(noise, rate, rounds):
    event = (
        dp.GaussianDpEvent(noise) if rate == 1 else dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    )
    direct = dp.pld.PLDAccountant().compose(event, rounds).get_epsilon(1e-6)
    assert accounting.epsilon([Gaussian(noise, rate, rounds)], 1e-6) == pytest.approx(direct, rel=1e-3)


def test_without_sampling_epsilon_solves_the_gaussian_mechanisms_equation():
    """Balle and Wang 2018, Theorem 8."""
    spent, sigma = accounting.epsilon([Gaussian(4, 1, 9)], 1e-5), 4 / 3
    tails = stats.norm.cdf([0.5 / sigma - spent * sigma, -0.5 / sigma - spent * sigma])
    assert tails[0] - math.exp(spent) * tails[1] == pytest.approx(1e-5, rel=1e-6)


@pytest.mark.parametrize(
    ("budget", "rate", "rounds"), [(2, 1, 1), (0.01, 1, 5000), (500, 1, 3), (8, 0.1, 50)]
)
def test_calibration_gives_the_least_noise_within_the_budget(budget, rate, rounds):
    def spent(noise):
        return accounting.epsilon([Gaussian(noise, rate, rounds)], 1e-5)

    assert spent(noise := accounting.calibrate(spent, budget)) <= budget < spent(0.997 * noise)


def test_releases_of_several_kinds_compose_as_in_the_library():
    events, library = (
        [Gaussian(1.1, 0.02, 500), Gaussian(9, 1, 2), Gaussian(30, 0.3, 90)],
        dp.pld.PLDAccountant(),
    )
    for noise, rate, count in events:
        library.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)
    assert accounting.epsilon(events, 1e-6) == pytest.approx(library.get_epsilon(1e-6), rel=1e-3)


def test_integer_noise_is_accounted_by_its_renyi_divergence():
    library = dp.rdp.RdpAccountant().compose(dp.GaussianDpEvent(4), 9).get_epsilon(1e-5)
    assert accounting.concentrated_epsilon([Gaussian(4, 1, 9)], 1e-5) == pytest.approx(library, rel=1e-3)


@pytest.mark.parametrize("noise", [secret_noise, SeededNoise(0)], ids=["secret", "seeded"])
@pytest.mark.parametrize("deviation", [0.8, 3.5])
def test_the_discrete_gaussian_has_its_chances(noise, deviation):
    draws, values = discrete_gaussian(noise, deviation, 200_000), np.arange(-40, 41)
    chances, edge = np.exp(-(values**2) / (2 * deviation**2)), int(3 * deviation)
    expected = np.bincount(values.clip(-edge, edge) + edge, chances / chances.sum() * len(draws))
    assert stats.chisquare(np.bincount(draws.clip(-edge, edge).astype(int) + edge), expected).pvalue > 1e-9


@pytest.mark.parametrize("noise", [secret_noise, SeededNoise(0)], ids=["secret", "seeded"])
def test_a_poisson_sample_tosses_a_coin_for_each(noise):
    picked = np.array([np.bincount(poisson_sample(noise, 12, 0.3, at), minlength=12) for at in range(4000)])
    assert picked.max() == 1 and stats.chisquare(picked.sum(0)).pvalue > 1e-9
    np.testing.assert_allclose(picked.mean(), 0.3, atol=0.015)
    np.testing.assert_allclose(np.cov(picked.T), 0.21 * np.eye(12), atol=0.025)


def test_secret_noise_is_standard_normal_and_never_repeats():
    first, second = secret_noise(300_001, "sum", 1), secret_noise(300_001, "sum", 1)
    assert len(np.unique(np.concatenate([first, second]))) > 600_000
    assert stats.kstest(first, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first[:-1:2], first[1::2])[0, 1]) < 6.5 / np.sqrt(150_000)
