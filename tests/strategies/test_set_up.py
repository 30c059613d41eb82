"""The rest of a paper's set-up: who trains, for how long, and how far the server steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedort
from fedort.store.run import read_checkpoint
from fedort.strategies import Strategy
from tests.support import federation, papers
from tests.support.federation import assert_same_weights


class HighestLoss:
    """Those who have not yet taken part, and then those with the highest loss."""

    def __init__(self):
        self._seen = {}

    def choose(self, draw):
        self._seen[draw.round] = {c.id: (c.participations, c.last_round, c.loss) for c in draw.candidates}
        return sorted(draw.candidates, key=lambda c: -(c.loss or np.inf))[: draw.count]


class Choosing:
    def __init__(self, choose):
        self.choose = choose


def cohorts(run):
    return [list(read_checkpoint(run.folder, number).cohort) for number in run.kept_rounds if number]


def federate(server, folder):
    with ThreadPoolExecutor(3) as threads:
        for path in folder.glob("clients/*.npz"):
            threads.submit(fedort.Client(server.address, path, state_dir=folder / path.stem, wait=30).run)
        return server.wait(60)


def test_a_cohort_rule_sees_each_client_s_last_loss_and_participation_across_a_resume(simulate):
    rule, overrides = HighestLoss(), {"round.clients": 1, "local.batch_size": 100}
    simulate(overrides | {"rounds": 2}, strategy=Strategy(cohort_rule=HighestLoss()))
    chosen = cohorts(simulate(overrides | {"rounds": 6}, strategy=Strategy(cohort_rule=rule)))
    assert chosen[:3] == [["ada"], ["bob"], ["cyd"]]
    history = federation.numpy_fedavg(federation.client_data(), chosen)
    known = dict.fromkeys(federation.CLIENT_SIZES, (0, 0, None))
    for number, ((client,), (_, loss)) in enumerate(zip(chosen, history, strict=True), 1):
        if number > 3:
            assert rule._seen[number] == {name: pytest.approx(facts) for name, facts in known.items()}
            assert client == max(known, key=lambda name: known[name][2])
        known[client] = known[client][0] + 1, number, loss


def test_a_cohort_rule_chooses_among_devices(serve, tmp_path):
    rule = Choosing(lambda draw: sorted(draw.candidates, key=lambda c: c.last_round)[: draw.count])
    server = serve({"rounds": 3, "data.clients": 3}, strategy=Strategy(cohort_rule=rule))
    assert sorted(cohorts(federate(server, tmp_path))) == [["ada"], ["bob"], ["cyd"]]


@pytest.mark.parametrize(
    ("choose", "overrides", "words"),
    [
        (lambda draw: ["zed", "ada"], {}, "chose zed, which is no candidate"),
        (lambda draw: ["ada", "ada"], {}, "must choose draw.count = 2 different clients"),
        (HighestLoss().choose, {"privacy.secure_aggregation": True}, "hides from the server"),
        (list, {"privacy": {"clip": 1, "epsilon": 3, "sampling": "poisson"}}, "drawn independently"),
    ],
)
def test_an_unsound_cohort_rule_is_refused(simulate, choose, overrides, words):
    with pytest.raises(fedort.InputError, match=words):
        simulate({"round.clients": 2} | overrides, strategy=Strategy(cohort_rule=Choosing(choose)))


def test_clients_train_for_lengths_of_their_own_in_a_simulation_and_on_devices(simulate, serve, tmp_path):
    local = {"batch_size": 100, "lr": 0.1, "epochs": 2, "clients": {"bob": {"steps": 5}}}
    overrides = {"rounds": 1, "round.clients": 3, "local": local}
    data = federation.client_data()
    alone = [federation.numpy_fedavg(data, [[name]], 5 if name == "bob" else 2)[0][0] for name in data]
    sizes = list(federation.CLIENT_SIZES.values())
    expected = papers.named(np.average([papers.flat(weights) for weights in alone], 0, sizes))
    assert_same_weights(simulate(overrides, "simulated").weights(), expected, 1e-6)
    assert_same_weights(federate(serve(overrides), tmp_path).weights(), expected, 1e-6)


def test_a_range_of_steps_is_drawn_for_each_client_and_round(simulate):
    class Counting(fedort.Algorithm):
        def finish(self, client):
            client.delta = client.steps

    overrides = {"rounds": 30, "round.clients": 1, "local": {"steps": [2, 4]}}
    run = simulate(overrides, strategy=Counting())
    steps = np.diff([run.weights(number)["b2"][0] for number in range(1, 31)]).round()
    assert set(steps) == {2, 3, 4}


def test_fednova_counts_each_client_s_own_steps_under_nesterov_momentum(simulate):
    local = {"lr": 1e-3, "batch_size": 100, "momentum": 0.5, "nesterov": True}
    short = local | {"steps": 3, "clients": {"bob": {"steps": 1}}}
    start = papers.flat(federation.initial_weights())
    nova, even = (
        papers.flat(simulate({"rounds": 1, "local": keys, "strategy": name}, name).weights()) - start
        for name, keys in (("fednova", short), ("fedavg", local | {"steps": 3}))
    )
    # At a small rate the gradients are constant, and one and three steps add up to 1.5 and 5.125 of them.
    np.testing.assert_allclose(nova, even * (97 * 5.125 + 11 * 1.5) / 108 / 5.125, atol=2e-5)


def test_a_schedule_scales_the_server_s_step(simulate):
    strategy = {"server_lr": 2, "schedule": {"kind": "exponential", "factor": 0.5}}

    class Constant(fedort.Algorithm):
        def finish(self, client):
            client.delta = 1

    halving = Strategy(algorithm=Constant(), server_rule=fedort.strategies.ServerSgd(lr=2))
    own = simulate({"strategy.schedule": strategy["schedule"]}, "own", strategy=halving)
    np.testing.assert_allclose(own.weights()["b2"] - federation.initial_weights()["b2"], 3.5, rtol=1e-6)
    named, plain = simulate({"strategy": strategy}), simulate({"strategy.server_lr": 2}, "plain")
    assert_same_weights(named.weights(1), plain.weights(1))
    second = [papers.flat(run.weights(2)) - papers.flat(run.weights(1)) for run in (named, plain)]
    np.testing.assert_allclose(second[0], second[1] / 2, atol=1e-6)
