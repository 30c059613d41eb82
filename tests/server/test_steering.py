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
