"""`fedort steer`, on a server with real clients."""

import threading
from contextlib import ExitStack

import onnx
import pytest

import fedort
from fedort.server.steering import make_request, send_request
from fedort.store.requests import Requests
from fedort.store.run import read_header
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, leased
from tests.support.federation import assert_same_weights


def steer(folder, settings=None, back_to=None, skip_round=False, write_off=None):
    return send_request(folder, make_request(settings or {}, back_to, skip_round, write_off), PATIENCE)


@pytest.mark.parametrize("source", [0, 2])
def test_a_steered_run_is_repeated_by_a_simulation_of_its_experiment(serve, cli, tmp_path, source):
    server = serve(
        {
            "rounds": 9,
            "round.clients": 3,
            "data.clients": 3,
            "strategy.name": "scaffold",
            "strategy.personal": "b2",
        }
    )
    holding, release = threading.Event(), threading.Event()

    def hold(activity):
        if (activity.stage, activity.round) == ("training", 7):
            holding.set()
            assert release.wait(PATIENCE)

    with ExitStack() as stack:
        for path in (tmp_path / "clients").iterdir():
            options = {"state_dir": tmp_path / path.stem, "model": tmp_path / f"{path.stem}.onnx"}
            stack.enter_context(fedort.Client(server.address, path, on_progress=hold, **options))
        stack.callback(release.set)
        assert holding.wait(PATIENCE)
        said = cli("steer", tmp_path / "run", "--back-to", source, "--set", "local.lr=0.03").exits(0).stdout
        release.set()
        run = server.wait(PATIENCE)
    assert said == f"{{ round = 8, lr = 0.03 }}\n{{ round = 7, back_to = {source} }}\n"

    repeated = fedort.simulate(run.experiment, tmp_path / "repeated", workers=1)
    assert_same_weights(run.weights(), repeated.weights(), 1e-6)
    own = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(tmp_path / "bob.onnx").graph.initializer}
    assert_same_weights(own, repeated.weights(client="bob"), 1e-6)


def test_a_smaller_cohort_frees_a_round_that_waits_and_outlasts_a_restart(serve, tmp_path):
    server = serve(overrides := {"rounds": 2, "round.clients": 2})
    (staying := Device(server.address, "staying")).check_in()
    leased(server, "leaving").leave()
    assert steer(tmp_path / "run", {"round.clients": 1}) == ["{ round = 1, clients = 1 }"]
    staying.take_lease()
    staying.send(staying.delta(0.25))
    eventually(lambda: fedort.Run(tmp_path / "run").metrics, "the round")
    server.stop()

    server = serve(overrides)
    fedort.Client(server.address, tmp_path / "clients/ada.npz").run()
    assert [line["clients"] for line in server.wait(PATIENCE).metrics] == [1, 1]


def test_a_request_waits_for_the_server_and_counts_once(serve, tmp_path):
    private = {"rounds": 4, "privacy.clip": 0.1, "privacy.noise_multiplier": 2}
    serve(private).stop()
    folder = tmp_path / "run"
    assert steer(folder, write_off=2) == []
    ((key, request),) = Requests(folder).pending()
    server = serve(private)
    eventually(lambda: len(fedort.Run(folder).metrics) == 2, "the rounds")
    server.stop()

    Requests(folder).write(key, request)  # as if the server had died before it removed that
    fedort.Client((server := serve(private)).address, tmp_path / "clients/ada.npz").run()
    lines = server.wait(PATIENCE).metrics
    assert [line["clients"] for line in lines] == [0, 0, 1, 1] and len(read_header(folder).steered) == 1
    assert 0 < lines[0]["epsilon"] < lines[1]["epsilon"] < lines[2]["epsilon"]


def test_clients_carry_on_when_a_run_is_restarted_with_more_rounds(serve, experiment_file, tmp_path):
    first = serve({"rounds": 3}, on_round=lambda _: first.stop())
    with fedort.Client(first.address, tmp_path / "clients/ada.npz") as client:
        first.wait(PATIENCE)
        first.stop()
        longer = fedort.Experiment.load(experiment_file, {"rounds": 5, "round.clients": 1})
        assert len(fedort.Server(longer, tmp_path / "run", listen=first.address).run().metrics) == 5
        assert client.wait(PATIENCE)


def test_a_lower_rate_rescues_a_run_that_diverged(serve, tmp_path):
    keys, data = {"local.lr": 1e30}, tmp_path / "clients/ada.npz"
    with fedort.Client((server := serve(keys)).address, data), pytest.raises(fedort.DivergedError):
        server.wait(PATIENCE)
    steer(tmp_path / "run", {"local.lr": 0.1})
    fedort.Client((server := serve(keys)).address, data).run()
    assert server.wait(PATIENCE).experiment["changes"] == [{"round": 1, "lr": 0.1}]


def test_a_skip_after_a_rollback_repeats_a_step_that_stands_and_the_best_round_is_kept(serve, tmp_path):
    def score(round):
        round.metrics["score"] = [0, 5, 1, 1, 9, 1, 0, 0][round.number]

    best = {"keep_rounds": 4, "keep_best": True, "stopping.metric": "score", "stopping.mode": "max"}
    device = Device(serve({"rounds": 9} | best, callbacks=[score]).address, "only")
    for change in 1, 2, 4, 8, 16:
        device.take_lease()
        device.send(device.delta(change))
    device.take_lease()
    steer(tmp_path / "run", back_to=3)
    device.take_lease()
    steer(tmp_path / "run", skip_round=True)
    run = fedort.Run(tmp_path / "run")
    eventually(lambda: len(run.metrics) == 7, "the skip")
    assert_same_weights(run.weights(), {name: w + 7 + 3 for name, w in run.weights(0).items()}, 1e-5)
    assert_same_weights(run.weights("best"), run.weights(1))


def test_an_evaluation_waits_for_its_quorum_until_that_is_lowered(serve, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fedort.server.dispatcher._RETRY_SECONDS", 0.1)
    server = serve({"evaluation.only": True, "round.clients": 2, "round.deadline": 1})
    with fedort.Client(server.address, tmp_path / "clients/ada.npz", model=tmp_path / "own.onnx"):
        (silent := Device(server.address, "silent")).caller.task_format = 2
        silent.take_lease()
        eventually(lambda: "fewer than 2 clients sent their scores" in caplog.text, "the retry")
        silent.leave()
        with pytest.raises(fedort.InputError, match="no round left"):
            steer(tmp_path / "run", write_off=5)
        steer(tmp_path / "run", {"round.min_clients": 1})
        assert server.wait(PATIENCE).metrics[0]["holdout_examples"] == 37
    assert not (tmp_path / "own.onnx").exists()


def test_refusals_leave_the_run_as_it_was(serve, finished_run, tmp_path):
    keys = {"rounds": 6, "keep_rounds": 4, "strategy.personal": "b2", "server.keep_states": 2}
    device = Device((server := serve(keys)).address, "only")
    with pytest.raises(fedort.InputError, match="no round has moved the weights"):
        steer(tmp_path / "run", skip_round=True)
    for _ in range(5):
        device.take_lease()
        device.send(device.delta(0.25))
    device.take_lease()
    for request, cause in [
        ({"back_to": 1}, "round 1 is not kept; the newest that are: 5, 4, 3, 2"),
        ({"back_to": 3}, "server.keep_states is 2. Go back to round 4 or later"),
        ({"settings": {"local.lr": 0.5}}, "no round left"),
        ({"settings": {"local.epochs": 2}}, "local.epochs cannot be changed"),
        ({"settings": {"round.clients": 0}}, "clients: expected a whole number >= 1"),
        ({}, "nothing to change"),
    ]:
        with pytest.raises(fedort.InputError, match=cause):
            steer(tmp_path / "run", **request)
    assert device.send(device.delta(0.25)) == ""
    device.leave()
    assert server.wait(PATIENCE).experiment["changes"] == []
    with pytest.raises(fedort.InputError, match="a simulation is not steered"):
        steer(finished_run.folder, back_to=1)
