"""What an algorithm keeps, sends and reads decides its storage, its traffic and its privacy."""

import numpy as np
import pytest

import fedort
from fedort.algorithms.ditto import Ditto
from fedort.algorithms.scaffold import Scaffold
from fedort.algorithms.tracing.tracer import trace
from fedort.config.settings import LocalSettings
from fedort.rounds.personal import ParameterSplit
from fedort.store.bundle import Bundle
from fedort.strategies import Buffered, Median, Strategy
from tests.support import federation, papers
from tests.support.federation import assert_same_weights, untimed
from tests.support.own_algorithm import Echo, echo

SIZE = sum(array.size for array in federation.initial_weights().values())


class Constants(fedort.Algorithm):
    """Δ has the norm 3, and the two values that are sent have 4 and 12: 13 in all."""

    def finish(self, client):
        client.delta = 3 / SIZE**0.5
        client.send("vector", np.ones_like(client.weights) * 4 / SIZE**0.5)
        client.send("number", 12)


class Listener:
    def __init__(self):
        self.heard = []

    def __deepcopy__(self, memo):
        return Listener()

    def step(self, aggregate, state):
        self.heard.append(
            {"delta": aggregate.delta.copy(), **{k: np.copy(v) for k, v in aggregate.sent.items()}}
        )
        state["unread"] = np.zeros(1000)
        return aggregate.delta


def heard(simulate, overrides, output="run"):
    listener = Listener()
    run = simulate(overrides, output, strategy=Strategy(algorithm=Constants(), server_rule=listener))
    return run, listener.heard


def test_only_what_is_sent_and_read_travels(simulate):
    line = heard(simulate, {"rounds": 2})[0].metrics[1]
    assert (line["bytes_up"], line["bytes_down"]) == (3 * 4 * (2 * SIZE + 1), 3 * 4 * SIZE)
    assert simulate(output="echo", strategy=echo()).metrics[1]["bytes_down"] == 3 * 4 * (2 * SIZE + 1)


def test_vectors_are_compressed_and_numbers_are_not(simulate):
    run, rounds = heard(simulate, {"rounds": 1, "compression.upload": "int8"})
    assert run.metrics[0]["bytes_up"] == 3 * (2 * (SIZE + 4) + 4)
    assert rounds[0]["number"] == 12
    np.testing.assert_allclose(rounds[0]["vector"], 4 / SIZE**0.5, rtol=0.01)


@pytest.mark.parametrize("masked", [False, True])
def test_all_that_is_sent_is_clipped_as_one_vector(simulate, masked):
    privacy = {"clip": 6.5, "noise_multiplier": 0, "secure_aggregation": masked}
    (means,) = heard(simulate, {"rounds": 1, "privacy": privacy})[1]
    norms = {name: np.linalg.norm(value) for name, value in means.items()}
    assert norms == pytest.approx({"delta": 1.5, "vector": 2, "number": 6}, rel=1e-5)


@pytest.mark.parametrize("local", [False, True])
def test_all_that_is_sent_has_noise_of_its_own_within_the_same_epsilon(simulate, local):
    overrides = {"rounds": 40, "privacy": {"clip": 26, "noise_multiplier": 0.01, "local_noise": local}}
    run, rounds = heard(simulate, overrides)
    noise = {name: np.array([means[name] for means in rounds]) for name in rounds[0]}
    deviation = 0.26 / 3 * (3**0.5 if local else 1)
    for name, tolerance in ("delta", 0.05), ("vector", 0.05), ("number", 0.35):
        assert noise[name].std() == pytest.approx(deviation, rel=tolerance)
    assert abs(np.corrcoef(noise["delta"].ravel(), noise["vector"].ravel())[0, 1]) < 0.06
    plain = simulate(overrides | {"rounds": 1}, "plain")
    assert run.metrics[0]["epsilon"] == plain.metrics[0]["epsilon"]


def test_a_reducer_cannot_take_a_second_vector(simulate):
    with pytest.raises(fedort.InputError, match="also sends 'number'"):
        simulate(strategy=Strategy(algorithm=Constants(), reducer=Median()))


def test_what_accumulates_cannot_be_buffered(simulate):
    with pytest.raises(fedort.InputError, match="FedBuff weighs down what is stale"):
        simulate(strategy=Strategy(algorithm=Scaffold(), buffered=Buffered()))


def test_a_resumed_run_is_the_same_to_the_bit_with_any_workers(simulate, tmp_path):
    papers.lay_out(tmp_path)
    overrides = {"rounds": 5, "round.clients": 3}
    whole = simulate(overrides, "whole", strategy=echo(), workers=2)
    simulate(overrides | {"rounds": 2}, strategy=echo())
    resumed = simulate(overrides, strategy=echo())
    assert_same_weights(resumed.weights(), whole.weights())
    assert untimed(resumed.metrics) == untimed(whole.metrics)


def test_a_resume_notices_another_algorithm_and_not_other_wording(cli, experiment_file, written, tmp_path):
    def run(step, rounds):
        overrides = {"strategy.name": written(step=step), "rounds": rounds}
        return cli.simulate(experiment_file, tmp_path / "run", overrides)

    run("client.descend(client.gradient(client.weights, batch) * 0.5)", 1).exits(0)
    run("client.descend(client.gradient(client.weights, batch) * 0.25)", 2).fails("the traced algorithm")
    run("g = client.gradient(client.weights, batch)\nunused = g + 1\nclient.descend(g * 0.5)", 2).exits(0)


@pytest.mark.parametrize(
    ("algorithm", "fingerprint"),
    [(Echo(), "001ca0ee8dfff635"), (Ditto(0.1), "19fbe434da626589")],
    ids=["echo", "ditto"],
)
def test_a_fingerprint_stays_the_same_so_that_stored_runs_resume(small_bundle, algorithm, fingerprint):
    split = ParameterSplit(Bundle.open(small_bundle).manifest)
    assert trace(algorithm, LocalSettings(momentum=0.5), split).program.fingerprint[:16] == fingerprint
