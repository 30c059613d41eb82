"""What else a private run measures, and the words in which `fedort inspect` gives its guarantee."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedort
from fedort.cli.inspection import facts_of
from fedort.privacy.moments import bounded_sums
from fedort.store.run import read_header
from tests.privacy.test_adaptive_accounts import gaussian_epsilon

BOUNDS = {"age": [0, 110], "*": [0, 300]}


@given(arrays(float, (1, 4, 5), elements=st.floats(-9, 9) | st.just(np.nan)))
def test_one_example_moves_the_sums_by_no_more_than_is_accounted_for(values):
    assert np.linalg.norm(bounded_sums(values, np.full(5, -2.0), np.arange(5.0))) <= (3 * 5) ** 0.5 + 1e-12


@pytest.fixture
def patients(tmp_path):
    random = np.random.default_rng(0)
    rows = zip(
        random.normal(55, 9, 6000), random.normal(130, 20, 6000), random.choice(["f", "m"], 6000), strict=True
    )
    lines = [f"{age:.1f},{pressure:.1f},{sex},{int(age > 55)}" for age, pressure, sex in rows]
    (tmp_path / "patients.csv").write_text("\n".join(["age,pressure,sex,ill", *lines]))
    data = {"train": tmp_path / "patients.csv", "target": "ill", "clients": 3}
    return {"rounds": 1, "model": {"name": "linear"}, "data": data, "local": {"steps": 1}}


def test_features_are_measured_within_the_budget(patients, tmp_path):
    privacy = {"unit": "example", "clip": 1, "epsilon": 8, "statistics": {"bounds": BOUNDS, "share": 0.5}}
    run = fedort.simulate(patients | {"privacy": privacy}, tmp_path / "run", workers=1)
    schema = read_header(run.folder).schema
    np.testing.assert_allclose(schema.mean, [55, 130, 0.5, 0.5], rtol=0.04)
    np.testing.assert_allclose(schema.std, [9, 20, 0.5, 0.5], rtol=0.1)
    assert 7.99 < run.metrics[-1]["epsilon"] <= 8


def test_the_sums_of_whole_clients_are_noisy_and_count_towards_epsilon(patients, tmp_path):
    def run(name, noise):
        privacy = {
            "clip": 1,
            "noise_multiplier": 3,
            "statistics": {"bounds": BOUNDS, "noise_multiplier": noise},
        }
        return fedort.simulate(patients | {"privacy": privacy}, tmp_path / name, workers=1)

    exact, noisy = read_header(run("exact", 0).folder).schema, run("noisy", 4)
    np.testing.assert_allclose([exact.mean[:2], exact.std[:2]], [[55, 130], [9, 20]], rtol=0.02)
    assert abs(read_header(noisy.folder).schema.mean[1] - exact.mean[1]) > 1
    assert noisy.metrics[0]["epsilon"] == pytest.approx(gaussian_epsilon(np.hypot(1 / 3, 1 / 4)))


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ({"bounds": {"age": [0, 110]}}, "bounds lacks pressure;"),
        ({"bounds": {"aeg": [0, 110]}}, "no column aeg; did you mean"),
        ({"bounds": [3, 1]}, "the least value and the greatest"),
        ({"bounds": [0, 1], "noise_multiplier": 0.1}, "would use up the whole budget"),
    ],
)
def test_bad_bounds_are_named(patients, tmp_path, statistics, message):
    with pytest.raises(fedort.InputError, match=message):
        fedort.simulate(
            patients | {"privacy": {"clip": 1, "epsilon": 2, "statistics": statistics}}, tmp_path / "run"
        )


def test_only_a_simulation_scores_holdouts_and_it_says_that_they_are_not_private(
    simulate, serve, caplog, tmp_path
):
    private = {"privacy": {"clip": 0.1, "epsilon": 2}, "data.holdout": 0.2}
    with pytest.raises(fedort.InputError, match=r"data\.holdout on a server"):
        serve(private)
    run = simulate(private)
    assert run.metrics[-1]["holdout_examples"] and "data.holdout have no noise" in caplog.text
    assert "data.holdout, WHICH ARE NOT PRIVATE" in facts_of(run.folder)["privacy"]["Also released"]
    fedort.report([run.folder], tmp_path / "report.html")
    assert "not private either" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("privacy", "heading", "words"),
    [
        ({}, "Trusted", "The server, which sees each client's update"),
        ({"local_noise": True}, "Trusted", "The site's own machine"),
        ({"noise": "correlated", "min_separation": 3}, "Trusted", "its backups"),
        ({"noise": "distributed", "secure_aggregation": True}, "Trusted", "At least 2 of the 2 or more"),
        ({"unit": "example"}, "Also released", "each site's number of examples"),
    ],
)
def test_the_guarantee_before_a_run_is_the_one_after_it(simulate, experiment_file, privacy, heading, words):
    settings = {"privacy": {"clip": 0.1, "epsilon": 2} | privacy, "data.train": "pooled.npz"}
    settings |= {"data.clients": 9, "round.clients": 3}
    before, after = (
        facts_of(experiment_file, settings)["privacy"],
        facts_of(simulate(settings).folder)["privacy"],
    )
    assert words in after[heading] and after["Guarantee"].startswith("None: a simulation's noise")
    assert "δ = 1e-05, for 3 rounds" in before["Guarantee"]
    assert all(before[key] == after[key] for key in after if key != "Guarantee")


def test_the_command_gives_the_noise_of_the_example_without_its_data(cli, pytestconfig):
    path = pytestconfig.rootpath / "simulations/private.toml"
    assert "off by 12 clips" in cli("inspect", path, "--set", "privacy.epsilon=2").exits(0).stdout
    assert (
        json.loads(cli("inspect", path, "--json", "--set", "privacy={}").exits(0).stdout)["privacy"] is None
    )
