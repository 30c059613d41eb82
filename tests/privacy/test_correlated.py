"""Correlated noise: against published values and jax-privacy's, and in a run."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import fedort
from fedort.config.settings import Blt
from fedort.config.validation import plain
from fedort.privacy import accounting, blt, calibration
from fedort.privacy.noise import SeededNoise
from fedort.rounds.messages import Limits
from fedort.store.run import read_checkpoint
from tests.privacy.test_adaptive_accounts import gaussian_epsilon
from tests.privacy.test_mechanism import Federation
from tests.support.federation import assert_same_weights

STORED = np.load(Path(__file__).parents[1] / "references/privacy_results.npz")
GIVEN = Blt(decays=tuple(STORED["decays"].tolist()), scales=tuple(STORED["scales"].tolist()))
CORRELATED = {"data.train": "pooled.npz", "data.clients": 12, "round.clients": 3, "rounds": 8}
CORRELATED |= {"privacy": {"clip": 0.1, "epsilon": 8, "noise": "correlated", "min_separation": 4}}


def matrix(parameters, rounds):
    column = [1] + [np.dot(parameters.scales, np.power(parameters.decays, i)) for i in range(rounds - 1)]
    return linalg.toeplitz(column, np.zeros(rounds))


def test_rho_is_the_published_one():
    """From the accounting tests of Google's federated-compute."""
    decays = [0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778]
    scales = [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734]
    privacy = {
        "clip": 1,
        "noise_multiplier": 1,
        "noise": "correlated",
        "blt": {"decays": decays, "scales": scales},
    }
    privacy |= {"max_participations": 2, "min_separation": 50}
    experiment = fedort.Experiment.from_dict({"rounds": 100, "model": {"name": "mlp"}, "privacy": privacy})
    assert accounting.rho(calibration.releases(experiment, 1, 100)) == pytest.approx(3.17226586, abs=1e-8)


def test_sensitivity_error_and_noise_are_those_of_jax_privacy():
    for (rounds, gap, most), expected in zip(STORED["limits"], STORED["sensitivity_and_error"], strict=True):
        found = blt.sensitivity(GIVEN, Limits(most, gap), rounds), blt.running_error(GIVEN, rounds)
        np.testing.assert_allclose(found, expected, 1e-9)
    buffers = None
    for draw, expected in zip(STORED["draws"], STORED["correlated"], strict=True):
        noise, buffers = blt.correlate(GIVEN, draw, buffers)
        np.testing.assert_allclose(noise, expected, atol=1e-12)


def test_the_fit_is_as_good_as_jax_privacys():
    for (rounds, gap, most), least in zip(STORED["limits"].tolist(), STORED["least_error"], strict=False):
        found = blt.fit(limits := Limits(most, gap), rounds)
        assert blt.sensitivity(found, limits, rounds) * blt.running_error(found, rounds) < 1.01 * least


@given(st.integers(1, 9), st.integers(1, 10), st.integers(1, 4))
def test_no_pattern_within_the_limits_exceeds_the_sensitivity(rounds, gap, most):
    patterns = (p for k in range(1, most + 1) for p in itertools.combinations(range(rounds), k))
    columns = matrix(GIVEN, rounds)
    worst = max(np.linalg.norm(columns[:, p].sum(1)) for p in patterns if all(np.diff(p) >= gap))
    assert blt.sensitivity(GIVEN, Limits(most, gap), rounds) == pytest.approx(worst)


def test_the_running_sum_is_off_by_twelve_clips_where_it_was_142():
    def measured(**privacy):
        experiment = fedort.Experiment.from_dict(
            {"rounds": 100, "model": {"name": "mlp"}, "privacy": {"clip": 1, "epsilon": 2} | privacy}
        )
        federation = Federation(2000, 300, **plain(calibration.fitted(experiment).privacy))
        return np.sqrt(np.mean((300 * np.cumsum([federation.play([]) for _ in range(100)], axis=0)) ** 2))

    assert measured() == pytest.approx(141.7, rel=0.03)
    assert measured(noise="correlated", max_participations=5, min_separation=20) == pytest.approx(
        12, rel=0.02
    )


def test_a_run_releases_one_gaussian_mechanism_through_a_rollback(simulate):
    """With no gradient, C times the steps gives back the independent draws, in every round that has one."""
    run = simulate(CORRELATED | {"local.lr": 0, "changes": [{"round": 4, "back_to": 1}]})
    privacy, trained = run.experiment["privacy"], [0, 1, 2, 4, 5, 6, 7]
    steps = np.diff([read_checkpoint(run.folder, number).weights for number in range(9)], axis=0)
    steps[3] = 0
    columns = matrix(Blt(**privacy["blt"]), 8)
    draws = columns @ steps * 3 / (0.1 * privacy["noise_multiplier"])
    np.testing.assert_allclose(draws[trained], [SeededNoise(7)(83, "sum", at) for at in trained], atol=1e-4)
    distance = np.linalg.norm(columns[:, [0, 4]].sum(1)) / privacy["noise_multiplier"]
    assert 7.99 < run.metrics[-1]["epsilon"] == pytest.approx(gaussian_epsilon(distance), rel=1e-6)


def test_an_extended_run_keeps_its_noise_and_stops_at_its_budget(simulate):
    first = simulate(CORRELATED | {"rounds": 6, "privacy.planned_rounds": 8}).experiment["privacy"]
    extended, whole = simulate(CORRELATED | {"rounds": 12}), simulate(CORRELATED, "whole")
    assert len(extended.metrics) == 8 and "would bring ε" in extended.metrics[-1]["stopped"]
    assert extended.experiment["privacy"] == first
    assert_same_weights(extended.weights(), whole.weights())
    with pytest.raises(fedort.InputError, match=r"privacy\.blt\.decays was"):
        simulate(CORRELATED | {"privacy.blt": plain(GIVEN)})


@pytest.mark.parametrize(
    "more",
    [
        {"privacy.secure_aggregation": True},
        {"strategy": "fedadam"},
        {"strategy": "feddyn"},
        {"privacy.clip": "adaptive"},
    ],
    ids=str,
)
def test_it_goes_with_the_other_parts_and_resumes_to_the_bit(simulate, more):
    settings = CORRELATED | more | {"privacy.planned_rounds": 8}
    simulate(settings | {"rounds": 3})
    resumed = simulate(settings)
    assert_same_weights(resumed.weights(), simulate(settings, "whole").weights())
    assert 7.9 < resumed.metrics[-1]["epsilon"] <= 8


def test_the_buffers_reach_nothing_that_is_shared(simulate, tmp_path, cli):
    run = simulate(CORRELATED)
    secret = read_checkpoint(run.folder, 8).noise["delta"][0, :2]
    fedort.report([run.folder], tmp_path / "report.html")
    shared = [run.export(tmp_path / "model.onnx"), tmp_path / "report.html", run.folder / "metrics.jsonl"]
    content = (
        b"".join(path.read_bytes() for path in shared)
        + cli("inspect", "--json", run.folder).exits(0).stdout.encode()
    )
    assert secret.tobytes() in (run.folder / "rounds/000008.safetensors").read_bytes()
    for form in secret.tobytes(), secret.astype(np.float32).tobytes(), str(abs(secret[0]))[:9].encode():
        assert form not in content
