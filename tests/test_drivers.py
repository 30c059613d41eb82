"""What was simulated is what gets deployed, and both are FedAvg."""

import logging
import threading

import numpy as np
import pytest

import fedort
from fedort.client.vectors import Vectors
from fedort.core.randomness import permutation
from fedort.store.journal import Journal
from fedort.store.run import read_checkpoint
from fedort.wire.protocol import CHUNK_BYTES
from tests.support import federation
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import CLIENT_SIZES, assert_same_weights, loss_and_accuracy, untimed

FULL_BATCHES = {"local.batch_size": 1000}


@pytest.fixture
def deploy(cli, experiment_file, tmp_path):
    def run(overrides):
        server, address = cli.server(experiment_file, tmp_path / "served", {"data.clients": 3} | overrides)
        for command in [*cli.clients(address, tmp_path / "clients"), server]:
            command.exits(0)
        assert not list(cli.scratch.iterdir())
        return fedort.Run(tmp_path / "served")

    return run


def assert_same_run(served, simulated):
    assert_same_weights(served.weights(), simulated.weights(), 1e-6)
    assert untimed(served.metrics) == [pytest.approx(line, abs=1e-6) for line in untimed(simulated.metrics)]


def cohorts(run):
    return [read_checkpoint(run.folder, number).cohort for number in run.kept_rounds]


@pytest.mark.parametrize("local", [{"local.momentum": 0.9}, {"local.optimizer": "adamw", "local.steps": 5}])
def test_shuffled_mini_batches_give_the_same_weights(simulate, deploy, local):
    simulated = simulate(local)
    assert_same_run(deploy(local), simulated)
    reshuffled = simulate(local | {"seed": 8}, "reshuffled")
    assert np.abs(reshuffled.weights()["w1"] - simulated.weights()["w1"]).max() > 1e-3


def test_full_batches_give_numpys_fedavg(simulate, deploy):
    history = federation.numpy_fedavg(federation.client_data(), [CLIENT_SIZES] * 3)
    traffic = 3 * sum(array.nbytes for array in federation.initial_weights().values())
    for run in simulate(FULL_BATCHES), deploy(FULL_BATCHES):
        for number, (line, (weights, loss)) in enumerate(zip(run.metrics, history, strict=True), start=1):
            assert_same_weights(run.weights(number), weights, 1e-6)
            test_loss, test_accuracy = loss_and_accuracy(weights, *federation.central_data())
            expected = {"round": number, "clients": 3, "bytes_up": traffic, "bytes_down": traffic}
            expected |= {"train_loss": loss, "test_loss": test_loss, "test_accuracy": test_accuracy}
            assert "seconds" in line
            assert untimed([line]) == [pytest.approx(expected, abs=1e-6)]


def test_held_out_examples_are_scored_and_never_trained_on(simulate, deploy):
    training, held_out = {}, []
    for client, (x, y) in federation.client_data().items():
        held, kept = np.split(permutation(len(y), 7, "holdout", client), [round(len(y) / 4)])
        training[client] = x[kept], y[kept]
        held_out.append((x[held], y[held]))
    x, y = map(np.concatenate, zip(*held_out, strict=True))
    history = federation.numpy_fedavg(training, [CLIENT_SIZES] * 3)

    overrides = FULL_BATCHES | {"data.holdout": 0.25, "eval_every": 2}
    simulated, served = simulate(overrides), deploy(overrides)
    assert_same_run(served, simulated)
    for run in simulated, served:
        assert_same_weights(run.weights(), history[-1][0], 1e-6)
        assert not {"holdout_loss", "test_loss"} & run.metrics[0].keys()
        for line, (weights, _) in zip(run.metrics[1:], history[1:], strict=True):
            assert line["holdout_examples"] == 9 + 3 + 15
            expected = pytest.approx(loss_and_accuracy(weights, x, y), abs=1e-6)
            assert (line["holdout_loss"], line["holdout_accuracy"]) == expected


def test_partial_participation(simulate, cli, experiment_file, tmp_path, caplog):
    overrides = FULL_BATCHES | {"rounds": 6, "round.clients": 2, "strategy.server_lr": 0.5}
    simulated = simulate(overrides)
    caplog.set_level(logging.INFO, "fedort")
    with fedort.Server(
        fedort.Experiment.load(experiment_file, overrides),
        tmp_path / "served",
        listen="127.0.0.1:0",
        on_round=lambda _: eventually(lambda: "(3 connected)" in caplog.text, "every client"),
    ) as server:
        clients = cli.clients(server.address, tmp_path / "clients")
        served = server.wait(PATIENCE)
    for client in clients:
        client.exits(0)

    assert len(set(cohorts(simulated))) > 1
    assert cohorts(served)[1:] == cohorts(simulated)[1:]  # the first round took whoever came first
    for run in simulated, served:
        assert [len(cohort) for cohort in cohorts(run)] == [2] * 6
        history = federation.numpy_fedavg(federation.client_data(), cohorts(run), server_lr=0.5)
        assert_same_weights(run.weights(), history[-1][0], 1e-6)


def test_a_model_of_several_chunks(simulate, deploy, tmp_path):
    for name, size in CLIENT_SIZES.items():
        federation.save(tmp_path / "clients" / f"{name}.npz", federation.examples(size, size, features=6000))
    federation.save(tmp_path / "test.npz", federation.examples(20, 1, features=6000))
    simulated = simulate({"rounds": 2, "model.name": "mlp", "model.input_shape": [6000]})
    assert simulated.metrics[0]["bytes_up"] / 3 > 4 * CHUNK_BYTES  # more than gRPC takes in one message
    assert_same_run(deploy({"rounds": 2, "model.path": str(simulated.folder / "bundle")}), simulated)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_device_downloads_the_weights_while_they_are_committed(serve, tmp_path, monkeypatch, is_private):
    commit, fetch, fetched, early = Journal.commit, Vectors._fetch, threading.Semaphore(0), []

    def slow_commit(journal, checkpoint):
        fetched.acquire()  # the round's own weights
        early.append(checkpoint.round == 1 and fetched.acquire(timeout=1 if is_private else 60))
        commit(journal, checkpoint)

    monkeypatch.setattr("fedort.server.dispatcher._EARLY_BYTES", 0)
    monkeypatch.setattr(Journal, "commit", slow_commit)
    monkeypatch.setattr(Vectors, "_fetch", lambda *given: (fetch(*given), fetched.release())[0])
    server = serve(
        {"rounds": 2} | ({"privacy": {"clip": 1.0, "noise_multiplier": 1.0}} if is_private else {})
    )
    fedort.Client(server.address, tmp_path / "clients" / "ada.npz").run()
    assert early == [not is_private, False]


# The first round's step is still finite, and overflows the logits of the second.
EXPLOSIVE = FULL_BATCHES | {"local.epochs": 1, "local.lr": 1e30, "data.test": "", "data.clients": 3}
EXPLOSIVE |= {"server.max_change": 1e38}


def assert_keeps_round_one(command, folder):
    command.fails("diverged in round 2", "Round 1 is kept", "local.lr")
    run = fedort.Run(folder)
    assert (run.kept_rounds, len(run.metrics)) == ([1], 1)
    assert all(np.isfinite(array).all() for array in run.weights().values())


def test_divergence_stops_a_simulation(cli, experiment_file, tmp_path):
    assert_keeps_round_one(cli.simulate(experiment_file, tmp_path / "run", EXPLOSIVE), tmp_path / "run")


def test_divergence_stops_a_server_and_its_clients(cli, experiment_file, tmp_path):
    server, address = cli.server(experiment_file, tmp_path / "run", EXPLOSIVE)
    for client in cli.clients(address, tmp_path / "clients"):
        client.fails("diverged", status=1)
    assert_keeps_round_one(server, tmp_path / "run")


def test_a_round_whose_test_loss_is_not_finite_is_taken_back(simulate, tmp_path):
    with pytest.raises(fedort.DivergedError, match=r"round 1: .* in the test loss\. No round was completed"):
        simulate(EXPLOSIVE | {"data.test": "test.npz"})
    assert not list((tmp_path / "run" / "rounds").iterdir())
    assert len(simulate().metrics) == 3  # with no past to alter, other settings are welcome
