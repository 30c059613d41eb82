"""Every named algorithm against its paper: on both engines, eagerly, and over gRPC across a SIGKILL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fedort
from fedort.store.run import read_checkpoint
from tests.support import algorithms, federation, papers
from tests.support.bundles import randn, write_model
from tests.support.commands import KILLED
from tests.support.federation import assert_same_weights

ROUNDS, TOLERANCE = 4, 1e-5
FIRST = {"fedprox": {"mu": 0.5}, "scaffold": {}, "fednova": {}}  # which `papers.Paper` states
NAMES = [*algorithms.CASES, *FIRST]
ECHO = NAMES[len(algorithms.CASES) - 1]
STALLING = """
import sys, time

def stall(round):  # so that the kill comes after round 2 is committed, and before it is recorded
    if round.number == 2 and not (mark := __import__("pathlib").Path(__file__ + ".done")).exists():
        mark.touch()
        print("stalled", file=sys.stderr, flush=True)
        time.sleep(600)
"""


def short(name):
    return name.rpartition(":")[2]


@pytest.fixture(autouse=True)
def seven_clients(experiment_file, tmp_path):
    papers.lay_out(tmp_path)


def settings(name):
    keys = FIRST[name] if name in FIRST else algorithms.CASES[name][1]
    return {
        "rounds": ROUNDS,
        "data.clients": 7,
        "round.clients": 7 if name == "moon" else 5,
        "local.momentum": algorithms.MOMENTUM,
        "strategy.name": name,
        **{f"strategy.{key}": value for key, value in keys.items()},
    }


def assert_follows_the_paper(run, name):
    """Returns the own model of each client that the paper gives one."""
    cohorts = [read_checkpoint(run.folder, number).cohort for number in range(1, ROUNDS + 1)]
    if name in FIRST:
        paper = papers.Paper(name, momentum=algorithms.MOMENTUM, **FIRST[name])
        history = [(papers.flat(weights), {}) for weights in paper.run(cohorts)]
    else:
        statement, keys = algorithms.CASES[name]
        history = list(statement(cohorts, **keys))
    assert len(history) == ROUNDS
    for number, (weights, _) in enumerate(history, 1):
        assert_same_weights(run.weights(number), papers.named(weights), TOLERANCE)
    plain = papers.Paper("fedavg", momentum=algorithms.MOMENTUM).run(cohorts)[-1]
    assert history[-1][1] or np.abs(history[-1][0] - papers.flat(plain)).max() > 100 * TOLERANCE
    return {client: papers.named(weights) for client, weights in history[-1][1].items()}


@pytest.mark.parametrize("name", NAMES, ids=short)
def test_simulated(simulate, compute, name):
    run = simulate(settings(name), **compute)
    for client, weights in assert_follows_the_paper(run, name).items():
        assert_same_weights(run.weights(client=client), weights, TOLERANCE)


@pytest.mark.parametrize("name", NAMES, ids=short)
def test_eagerly(simulate, name):
    run = simulate(settings(name), eager=True)
    for client, weights in assert_follows_the_paper(run, name).items():
        assert_same_weights(run.weights(client=client), weights, TOLERANCE)


def federate(address, folder, models=False):
    def client(name):
        model = folder / f"{name}.onnx" if models else None
        return fedort.Client(address, folder / f"clients/{name}.npz", state_dir=folder / name, model=model)

    threads = ThreadPoolExecutor(len(papers.SIZES))
    return [(each := client(name), threads.submit(each.run)) for name in papers.SIZES]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == ECHO else pytest.mark.slow, id=short(n)) for n in NAMES]
)
def test_over_grpc_across_a_kill(cli, experiment_file, tmp_path, name):
    (tmp_path / "stalling.py").write_text(STALLING)
    overrides = settings(name) | {"callbacks": "stalling:stall"}
    server, address = cli.server(experiment_file, tmp_path / "run", overrides)
    clients = federate(address, tmp_path, models=True)
    try:
        server.says("stalled")
        server.kill()
        server.exits(KILLED)
        cli.server(experiment_file, tmp_path / "run", overrides, listen=address)[0].exits(0)
        assert all(outcome.result(60) for _, outcome in clients)
    finally:
        for client, _ in clients:
            client.stop()
    for client, weights in assert_follows_the_paper(fedort.Run(tmp_path / "run"), name).items():
        exported = onnx.load(tmp_path / f"{client}.onnx").graph.initializer
        assert_same_weights({t.name: onnx.numpy_helper.to_array(t) for t in exported}, weights, TOLERANCE)


@pytest.mark.parametrize("name", ["feddyn", "qfedavg", ECHO], ids=short)
def test_secure_aggregation_gives_the_plain_result(serve, simulate, tmp_path, name):
    overrides = settings(name) | {"privacy.secure_aggregation": True}
    server = serve(overrides)
    assert all(outcome.result(120) for _, outcome in federate(server.address, tmp_path))
    assert_follows_the_paper(server.wait(120), name)
    assert_follows_the_paper(simulate(overrides, "simulated"), name)


def test_holdout_scores_are_of_each_client_s_own_weights(simulate):
    runs = [
        simulate({"data.holdout": 0.3, "rounds": 1, "strategy": strategy}, strategy["name"])
        for strategy in ({"name": "ditto", "mu": 0}, {"name": "fedavg", "personal": "*"})
    ]
    # Without a pull, Ditto's own models are trained as wholly personal ones are.
    assert runs[0].metrics[0]["holdout_loss"] == pytest.approx(runs[1].metrics[0]["holdout_loss"], abs=1e-6)
    assert not np.allclose(runs[0].weights()["w1"], federation.initial_weights()["w1"])


def test_own_weights_have_batch_norm_statistics_of_their_own(simulate, written, tmp_path):
    text = """(float[n, 6] x) => (float[n, 3] y) {
        h = MatMul(x, w)
        y = BatchNormalization<momentum = 0.5>(h, scale, shift, mean, var)
    }"""
    start = {"w": randn(6, 3), "scale": 1 + randn(3) / 9, "shift": randn(3)}
    start |= {"mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}
    overrides = {
        "model": {"path": str(write_model(tmp_path, text, start)), "batch_norm": "train"},
        "strategy.name": written(own_weights="v", finish="client.kept['v'] = 3 * client.received"),
        "local": {"steps": 1, "batch_size": 100, "lr": 0},
        "rounds": 2,
    }
    run = simulate(overrides)
    for client, (x, _) in federation.client_data().items():
        own, hidden = run.weights(client=client), x @ (3 * start["w"])
        np.testing.assert_allclose(own["mean"], 0.75 * hidden.mean(axis=0), atol=1e-5)
        np.testing.assert_allclose(own["var"], 0.25 + 0.75 * hidden.var(axis=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"strategy.name": "fedrep"}, "needs a head on each client"),
        ({"strategy": {"name": "fedrep", "personal": "w2", "head_epochs": 2}}, "local.epochs must be above"),
        ({"strategy": {"name": "moon", "layer": "hiden"}}, "no value named hiden; did you mean hidden"),
        ({"strategy.name": "qfedavg", "privacy": {"clip": 1, "epsilon": 2}}, "divide by a noisy sum"),
    ],
)
def test_what_does_not_suit_an_algorithm_is_refused(simulate, overrides, words):
    with pytest.raises(fedort.InputError, match=words):
        simulate(overrides)
