"""Privacy and compression, switched on from the experiment, in a simulation."""

import dp_accounting as dp
import numpy as np
import pytest

import fedort
from fedort.store.run import read_checkpoint
from tests.support import federation
from tests.support.federation import assert_same_weights, untimed

PRIVATE = {"privacy.clip": 0.1, "privacy.noise_multiplier": 1.5}
SECURE = {"privacy.secure_aggregation": True}
POOLED = {"data.train": "pooled.npz", "data.clients": 40, "round.clients": 2}
FULL_BATCH = {"local.batch_size": 100}
SIZE = 83


def flat(weights):
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def direct(event, rounds):
    return dp.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, rounds).get_epsilon(1e-5)


def numpy_deltas(weights):
    for x, y in federation.client_data().values():
        local = weights
        for _ in range(2):
            local = {name: local[name] - 0.1 * g for name, g in federation.gradients(local, x, y).items()}
        yield flat(local) - flat(weights)


def test_clipping_matches_numpy(simulate):
    run = simulate(FULL_BATCH | {"rounds": 1, "privacy.clip": 0.15, "privacy.noise_multiplier": 0})
    deltas = list(numpy_deltas(federation.initial_weights()))
    norms = [np.linalg.norm(delta) for delta in deltas]
    assert min(norms) < 0.15 < max(norms)
    expected = np.mean(
        [delta * min(1, 0.15 / norm) for delta, norm in zip(deltas, norms, strict=True)], axis=0
    )
    np.testing.assert_allclose(flat(run.weights()) - flat(run.weights(0)), expected, atol=1e-6)
    assert run.metrics[0]["epsilon"] is None


def test_a_private_run_shows_epsilon_and_withholds_the_rest(simulate, caplog, cli, tmp_path):
    run = simulate(PRIVATE)
    for line in run.metrics:
        assert line["epsilon"] == pytest.approx(direct(dp.GaussianDpEvent(1.5), line["round"]), rel=1e-3)
        assert line["train_loss"] is None
    assert run.label_counts == {} and "not private" in caplog.text
    assert read_checkpoint(run.folder, 3).ledger.releases == 3
    assert "not private" in cli("inspect", run.folder).exits(0).stdout
    fedort.report([run.folder], tmp_path / "report.html")
    assert "not private" in (tmp_path / "report.html").read_text()


def test_poisson_sampling_is_amplified_and_survives_an_empty_draw(simulate):
    run = simulate(
        PRIVATE | POOLED | {"rounds": 60, "privacy.sampling": "poisson", "local.lr": 0, "eval_every": 99}
    )
    sizes = np.array([line["clients"] for line in run.metrics])
    assert sizes.min() == 0 and sizes.max() > 3 and sizes.mean() == pytest.approx(2, abs=0.55)
    event = dp.PoissonSampledDpEvent(2 / 40, dp.GaussianDpEvent(1.5))
    assert run.metrics[-1]["epsilon"] == pytest.approx(direct(event, 60), rel=1e-3)
    steps = np.diff([flat(run.weights(number)) for number in range(61)], axis=0)
    for some in steps[sizes == 0], steps[sizes > 2]:
        assert some.std() == pytest.approx(1.5 * 0.1 / 2, rel=0.15)


def test_a_calibrated_run_spends_its_budget_and_an_extension_cannot_pass_it(simulate):
    budget = {"privacy.clip": 0.1, "privacy.epsilon": 2}
    run = simulate(budget)
    noise = run.experiment["privacy"]["noise_multiplier"]
    assert 1.99 < run.metrics[-1]["epsilon"] <= 2 and "stopped" not in run.metrics[-1]

    extended = simulate(budget | {"rounds": 9})
    assert len(extended.metrics) == extended.experiment["rounds"] == 3
    with pytest.raises(
        fedort.InputError, match=f"privacy.epsilon was 2.* privacy.noise_multiplier = {noise}"
    ):
        simulate(budget | {"rounds": 9, "privacy.epsilon": 3})
    with pytest.raises(fedort.InputError, match=r"privacy\.noise_multiplier was"):
        simulate(budget | {"privacy.noise_multiplier": 1})

    last = simulate(budget | {"rounds": 9, "privacy.epsilon": 3, "privacy.noise_multiplier": noise}).metrics[
        -1
    ]
    assert last["epsilon"] <= 3 < direct(dp.GaussianDpEvent(noise), last["round"] + 1)
    assert "privacy.epsilon is 3" in last["stopped"] and "test_loss" in last


@pytest.mark.parametrize(
    "overrides",
    [
        {"privacy.clip": {"kind": "adaptive"}, "privacy.noise_multiplier": 0.5, "strategy.name": "fedadam"}
        | SECURE,
        PRIVATE | {"privacy.local_noise": True, "compression.upload": "int8"},
        {"compression.upload": {"kind": "top-k", "fraction": 0.1}, "compression.download": "fp16"},
    ],
    ids=["adaptive", "local", "top-k"],
)
def test_neither_workers_nor_a_crash_before_the_record_change_a_bit(simulate, overrides):
    def crash(shown):
        if shown.number == 2:
            raise KeyboardInterrupt

    whole = simulate(overrides, "whole", workers=2)
    with pytest.raises(KeyboardInterrupt):
        simulate(overrides, callbacks=[crash])
    resumed = simulate(overrides)
    assert_same_weights(resumed.weights(), whole.weights())
    assert untimed(resumed.metrics) == untimed(whole.metrics)


def test_a_client_that_diverges_under_privacy_sends_no_change(simulate):
    run = simulate({"rounds": 1, "privacy.clip": 1, "privacy.noise_multiplier": 0, "local.lr": 1e38})
    assert_same_weights(run.weights(), run.weights(0))
    assert run.metrics[0]["clients"] == 3


@pytest.mark.parametrize(("secure", "bounded"), [(False, True), (True, False)])
def test_only_secure_aggregation_lets_a_faulty_client_pass_the_norm(simulate, secure, bounded):
    faulty = {"fleet.faulty": {"kind": "sign-flip", "fraction": 1, "scale": 50}, "rounds": 1}
    run = simulate(PRIVATE | faulty | {"privacy.noise_multiplier": 0, "privacy.secure_aggregation": secure})
    assert (np.linalg.norm(flat(run.weights()) - flat(run.weights(0))) <= 0.1) == bounded


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "fednova"])
def test_secure_aggregation_only_rounds(simulate, name):
    plain, secure = (simulate({"strategy.name": name} | more, str(len(more))) for more in ({}, SECURE))
    assert_same_weights(secure.weights(), plain.weights(), 5e-7)
    assert secure.metrics[-1]["train_loss"] == pytest.approx(plain.metrics[-1]["train_loss"], abs=1e-6)


def test_an_update_past_the_range_stops_the_run_until_that_is_raised(simulate):
    with pytest.raises(fedort.InputError, match=r"client ada needs a range of .* privacy\.range is 0.001"):
        simulate(SECURE | {"privacy.range": 0.001})
    assert len(simulate(SECURE | {"privacy.range": 2}).metrics) == 3


def test_top_k_with_error_feedback_matches_numpy(simulate):
    run = simulate(FULL_BATCH | {"compression.upload": {"kind": "top-k", "fraction": 0.1}})
    residuals, sizes = np.zeros((3, SIZE)), list(federation.CLIENT_SIZES.values())
    for number in 1, 2, 3:
        residuals += list(numpy_deltas(run.weights(number - 1)))
        sent = np.where(np.abs(residuals) >= np.sort(np.abs(residuals))[:, [-8]], residuals, 0).astype(
            np.float16
        )
        residuals -= sent
        step = flat(run.weights(number)) - flat(run.weights(number - 1))
        np.testing.assert_allclose(step, np.average(sent.astype(float), 0, sizes), atol=1e-6)
    assert run.metrics[0]["bytes_up"] == 3 * (4 + 8 * 2 + 8 + 1)


def test_clients_train_from_the_fp16_download_and_the_server_keeps_float32(simulate):
    run = simulate(FULL_BATCH | {"rounds": 1, "compression.download": "fp16"})
    halves = {name: value.astype(np.float16).astype(float) for name, value in run.weights(0).items()}
    expected = np.average(list(numpy_deltas(halves)), 0, list(federation.CLIENT_SIZES.values()))
    np.testing.assert_allclose(flat(run.weights()) - flat(run.weights(0)), expected, atol=3e-7)
    assert run.metrics[0]["bytes_down"] == 3 * (4 + 2 * SIZE)


def test_compression_shortens_a_simulated_upload(simulate):
    slow = {"rounds": 1, "fleet.upload": 1}
    assert simulate(slow | {"compression.upload": "int8"}).metrics[0]["simulated_seconds"] == 4 + SIZE


POISSON = PRIVATE | {"privacy.sampling": "poisson"}
REFUSED = [
    ({"privacy.clip": 1}, "clip alone is not private"),
    (PRIVATE | {"privacy.clip": "0.5"}, "without quotes"),
    ({"privacy.epsilon": 1}, "epsilon needs clip"),
    ({"privacy.max_dropout": 0.1}, "max_dropout needs secure_aggregation"),
    (SECURE | {"privacy.max_dropout": 0.96}, "must leave some clients"),
    (PRIVATE | {"privacy.epsilon": 1}, "round 1 would bring ε to 2.7"),
    (PRIVATE | {"privacy.clip": {"kind": "adaptive", "count_noise": 0.75}}, "count_noise would use up"),
    (PRIVATE | {"compression.upload": "top-k"}, "error feedback"),
    (PRIVATE | {"strategy.name": "scaffold"}, "control variates"),
    (PRIVATE | {"strategy.name": "fednova"}, "step counts"),
    (PRIVATE | {"strategy.name": "fedbuff", "privacy.clip": {"kind": "adaptive"}}, "stale update"),
    (PRIVATE | {"stopping.metric": "train_loss"}, "withheld"),
    *[(both | {"strategy.name": "median"}, "a reducer") for both in (PRIVATE, SECURE)],
    (PRIVATE | {"data.standardize": True}, "data.standardize"),
    (SECURE | {"strategy.name": "fedbuff"}, "FedBuff"),
    (SECURE | {"compression.upload": "fp16"}, "compression.upload"),
    (SECURE | {"round.clients": 1}, "a round of one client"),
    (POISSON | {"round.min_clients": 2}, "drawn independently"),
    (POISSON | {"round.over_select": 1.2}, "drawn independently"),
    (POISSON | {"privacy.local_noise": True}, "sees who was drawn"),
    (POISSON | SECURE, "may be of one client"),
    ({"compression.upload": "int4"}, "did you mean int8"),
    ({"compression.download": "int8"}, "compression.download"),
]


@pytest.mark.parametrize(("overrides", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_what_would_break_a_promise_is_refused(simulate, tmp_path, overrides, reason):
    with pytest.raises(fedort.InputError, match=reason):
        simulate(overrides)
    assert not (tmp_path / "run").exists()


def test_batch_norms_statistics_are_refused_or_stay_personal_or_travel_whole(tmp_path, request):
    def run(output, overrides):
        path = request.config.rootpath / "tests/models/bn1d/experiment.toml"
        experiment = fedort.Experiment.load(path, {"data.clients": 2, "local.batch_size": 99} | overrides)
        return fedort.simulate(experiment.override({"rounds": 1}), tmp_path / output, workers=1)

    with pytest.raises(fedort.InputError, match="does not cover BatchNorm's statistics"):
        run("refused", PRIVATE)
    plain = run("plain", {})
    bundle = {"model.path": str(plain.folder / "bundle")}
    names = [name for name in plain.weights() if "running" in name]
    assert len(names) >= 2

    for output, overrides, number, tolerance in (
        ("personal", PRIVATE | {"strategy.personal": names}, 0, 0),
        ("sparse", {"compression.upload": "top-k"}, 1, 0),
        ("secure", SECURE, 1, 2e-7),
    ):
        weights, expected = run(output, bundle | overrides).weights(), plain.weights(number)
        assert_same_weights({n: weights[n] for n in names}, {n: expected[n] for n in names}, tolerance)
