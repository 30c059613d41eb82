"""With an adaptive clip, ε covers the vote that a client changes when its update is replaced by zeros."""

import math
import shutil

import numpy as np
import pytest
from scipy import optimize, signal, stats

import fedort
from fedort.privacy.calibration import calibrated_multiplier, split_noise
from fedort.privacy.mechanism import ClientLevel
from fedort.rounds.messages import Ledger
from tests.formats import make
from tests.privacy.test_mechanism import Federation

DELTA = 1e-5


def gaussian_epsilon(distance):
    """For two unit Gaussians that far apart. Balle and Wang 2018, Theorem 8."""

    def excess(epsilon):
        above, below = stats.norm.logcdf(np.array([1, -1]) * distance / 2 - epsilon / distance)
        return math.exp(above) - math.exp(epsilon + below) - DELTA

    return optimize.brentq(excess, 0, 1e4)


def true_epsilon(multiplier, count_noise, rounds):
    """Δ has the noise of Andrew et al. 2021, Theorem 1. The neighbour moves it by C, and the count by 1."""
    on_delta = (multiplier**-2 - (2 * count_noise) ** -2) ** -0.5
    return gaussian_epsilon(math.sqrt(rounds) * math.hypot(1 / on_delta, 1 / count_noise))


@pytest.mark.parametrize("count_noise", [None, 1.6, 40])
@pytest.mark.parametrize("secure", [False, True])
def test_epsilon_follows_from_what_two_neighbours_send_and_the_noise_in_their_task(count_noise, secure):
    clip = {"kind": "adaptive", "norm": 0.5, "count_noise": count_noise}
    federation = Federation(2, 3, clip=clip, noise_multiplier=3, local_noise=True, secure_aggregation=secure)
    clipping = federation.task.clipping
    real, zeros = federation.send("ada", [30, 40]), federation.send("ada", [0, 0])  # with the same draws
    distance = math.hypot(
        *(real.vectors["delta"] - zeros.vectors["delta"]) / clipping.noise,
        (real.scalars["unclipped"] - zeros.scalars["unclipped"]) / clipping.count_noise,
    )
    for _ in range(4):
        federation.play([[0, 0]])
    reported = federation.aggregator.mechanism.epsilon(federation.last.ledger)
    assert reported == pytest.approx(gaussian_epsilon(2 * distance), rel=1e-5)


@pytest.mark.parametrize("more", [{}, {"secure_aggregation": True}, {"local_noise": True}], ids=str)
def test_a_calibrated_run_spends_its_budget_and_no_more(simulate, more):
    run = simulate({"privacy": {"clip": "adaptive", "epsilon": 8} | more})
    multiplier = run.experiment["privacy"]["noise_multiplier"]
    expected = [true_epsilon(multiplier, 2 * multiplier, number) for number in (1, 2, 3)]
    assert [line["epsilon"] for line in run.metrics] == pytest.approx(expected, rel=1e-6)
    assert 7.99 < expected[-1] <= 8


@pytest.mark.parametrize(("recorded", "rounds"), [(2, 2), (2, 3), (1, 2)])
def test_a_run_from_release_1_reports_the_true_epsilon_once_resumed(
    request, tmp_path, caplog, recorded, rounds
):
    folder = shutil.copytree(request.config.rootpath / "tests/formats/1", tmp_path / "stored")
    metrics = folder / "private/metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:recorded]))
    before = fedort.Run(folder / "private").metrics
    for _ in range(2):
        after = make.run(folder, "private", rounds).metrics
    expected = [true_epsilon(0.1, 0.2, number + 1) for number in range(rounds)]
    assert [line["epsilon"] for line in after] == pytest.approx(expected, rel=1e-6)
    assert [line | {"epsilon": 0} for line in after[:recorded]] == [line | {"epsilon": 0} for line in before]
    assert caplog.text.count("as an earlier fedort recorded") == 1


def private(cohort, count_noise=None, **privacy):
    clip = {"kind": "adaptive", "norm": 0.1, "count_noise": count_noise}
    tables = {"round": {"clients": cohort}, "data": {"clients": 1000}, "privacy": {"clip": clip} | privacy}
    return fedort.Experiment.from_dict({"rounds": 16, "model": {"name": "mlp"}} | tables)


@pytest.mark.parametrize(("cohort", "given", "count_noise"), [(1000, None, 50), (10, 2.5, 2.5), (10, 9, 9)])
def test_calibration_allows_for_any_count_noise(cohort, given, count_noise):
    multiplier = calibrated_multiplier(private(cohort, given, epsilon=8))
    assert true_epsilon(multiplier, count_noise, 16) <= 8 < true_epsilon(0.997 * multiplier, count_noise, 16)


def test_a_count_that_alone_would_pass_the_budget_is_refused():
    assert gaussian_epsilon(4 / 2.402) < 8 < gaussian_epsilon(4 / 2.4)
    with pytest.raises(fedort.InputError, match=r"count_noise would use up .* raise it above 2\.401"):
        calibrated_multiplier(private(10, 2.4, epsilon=8))


@pytest.mark.parametrize(("cohort", "count_noise"), [(20, 0.55), (50, 2), (500, 25)])
def test_with_sampling_epsilon_covers_the_exact_privacy_loss(cohort, count_noise):
    """Both neighbours may be drawn, and vote. Their loss is found on a grid, and composed by convolution."""
    experiment = private(cohort, count_noise, noise_multiplier=1, sampling="poisson")
    rate, (on_delta, _), step = cohort / 1000, split_noise(experiment, 1), 2e-3
    delta, count = np.meshgrid(*[np.arange(-8, 9, 0.02)] * 2)

    def released(change, vote):
        absent = np.exp(-(delta**2 + count**2) / 2)
        drawn = np.exp(-((delta - change / on_delta) ** 2 + (count - vote / count_noise) ** 2) / 2)
        return ((1 - rate) * absent + rate * drawn).ravel() / absent.sum()

    mechanism = ClientLevel(experiment, None)
    reported = mechanism.epsilon(Ledger(16, 1, rate, 0.1))
    real, zeros = released(1, -0.5), released(0, 0.5)
    for first, second in (real, zeros), (zeros, real):
        losses = np.rint(np.log(first / second) / step).astype(int)
        chances = np.bincount(losses - losses.min(), first)
        for _ in range(4):
            chances = signal.fftconvolve(chances, chances)
        totals = (np.arange(len(chances)) + 16 * losses.min()) * step
        beyond = totals > reported
        assert chances[beyond] @ -np.expm1(reported - totals[beyond]) <= DELTA
