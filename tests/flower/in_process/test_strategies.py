"""Flower's strategies inside fedort, against fedort's own and against the same strategies in Flower."""

import re
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from flwr.serverapp import strategy as flower

import fedort
from fedort.flower import client_app, initial_arrays, strategy
from fedort.flower.records import to_arrays, to_record
from tests.flower.nodes import federate
from tests.support.bundles import MODELS, prepared
from tests.support.federation import assert_same_weights

SEVEN = {"data.train": "pooled.npz", "data.clients": 7, "data.partition": "quantity"}
PAIRS = {
    "fedavg": (flower.FedAvg, {}),
    "fedavgm": (lambda: flower.FedAvgM(server_momentum=0.9, server_learning_rate=0.5), {"server_lr": 0.5}),
    "median": (flower.FedMedian, {}),
    "krum": (lambda: flower.Krum(num_malicious_nodes=2), {"byzantine": 2}),
    "fedprox": (lambda: flower.FedProx(proximal_mu=0.5), {"mu": 0.5}),
    "trimmed-mean": (lambda: flower.FedTrimmedAvg(beta=0.3), {"trim": 0.3}),
}


def clipped(inner):
    return flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0, 3, clipped_count_stddev=0)


class Remembering(flower.FedAvg):
    """Its step depends on every kind of state that can be saved."""

    def __init__(self):
        super().__init__()
        self.visits, self.random, self.best = defaultdict(int), np.random.default_rng(0), np.float32("inf")

    def aggregate_train(self, server_round, replies):
        for reply in replies:
            self.visits[reply.metadata.src_node_id] += 1
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.history = [*getattr(self, "history", []), (server_round, {"loss": metrics["train_loss"]})]
        shift = self.random.random() + max(self.visits.values()) + self.history[0][1]["loss"]
        return to_record({key: value + shift / 100 for key, value in to_arrays(arrays).items()}), metrics


@pytest.mark.parametrize("name", PAIRS)
def test_it_agrees_with_our_own(simulate, name):
    make, keys = PAIRS[name]
    ours = simulate(SEVEN | {"strategy": {"name": name} | keys}, "ours")
    assert_same_weights(simulate(SEVEN, strategy=strategy(make())).weights(), ours.weights(), 1e-6)


@pytest.fixture(scope="module")
def batch_norm(tmp_path_factory):
    case = MODELS / "bn_train_op17"
    bundle = prepared(tmp_path_factory.mktemp("bn"), case / "model.onnx")
    table = {"rounds": 2, "model": {"path": bundle}, "data": {"train": case / "data.npz", "clients": 3}}
    return fedort.Experiment.from_dict(table)


@pytest.mark.parametrize("name", ["fedavgm", "median"])
def test_batch_norm_s_statistics_meet_a_robust_rule_but_no_optimizer(batch_norm, tmp_path, name):
    make, keys = PAIRS[name]
    ours = fedort.simulate(
        batch_norm.override({"strategy": {"name": name} | keys}), tmp_path / "a", workers=1
    )
    theirs = fedort.simulate(batch_norm, tmp_path / "b", workers=1, strategy=strategy(make()))
    assert_same_weights(theirs.weights(), ours.weights(), 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: flower.FedAdam(eta=0.01),
        lambda: flower.QFedAvg(0.1, q=2),
        lambda: clipped(flower.FedAvgM(server_momentum=0.9)),
        Remembering,
    ],
    ids=["adam", "q", "wrapped", "own"],
)
def test_a_resumed_run_gives_what_flower_itself_does(simulate, experiment_file, make):
    simulate({"rounds": 1}, strategy=strategy(make()))
    run = simulate(strategy=strategy(make()))
    result = federate(make(), [client_app(experiment_file)] * 3, initial_arrays(experiment_file))
    assert_same_weights(run.weights(), to_arrays(result.arrays), 1e-6)


def test_one_object_serves_two_runs(simulate):
    shared = strategy(Remembering())
    first, second = (simulate(output=output, strategy=shared).weights() for output in "ab")
    assert_same_weights(first, second)


def test_a_run_s_momentum_is_never_taken_for_the_start(simulate):
    source = flower.FedAvgM(server_momentum=0.9)
    first, second = strategy(source), strategy(source)
    simulate(strategy=first)
    for again in (
        lambda: strategy(source),
        lambda: strategy(clipped(source)),
        lambda: simulate(output="b", strategy=second),
    ):
        with pytest.raises(fedort.InputError, match="holds the state of an earlier run"):
            again()


def test_a_strategy_without_state_can_be_wrapped_again(simulate):
    source = flower.FedMedian()
    assert_same_weights(*(simulate(output=output, strategy=strategy(source)).weights() for output in "ab"))


def test_a_resume_notices_other_settings(simulate):
    simulate({"rounds": 1}, strategy=strategy(clipped(flower.FedAvgM(server_momentum=0.9))))
    with pytest.raises(fedort.InputError, match=r"was .*server_momentum=0\.9.* now .*server_momentum=0\.5"):
        simulate(strategy=strategy(clipped(flower.FedAvgM(server_momentum=0.5))))


def test_state_that_cannot_be_saved_is_named(simulate, caplog):
    def make(**options):
        source = flower.FedAvg()
        source.guard = threading.Lock()
        return strategy(source, **options)

    simulate({"rounds": 2}, strategy=make())
    assert caplog.text.count("keeps guard, which cannot be saved") == 1
    with pytest.raises(fedort.InputError, match=r"cannot resume: .* ignore=\['guard'\]"):
        simulate(strategy=make())
    assert len(simulate(strategy=make(ignore=["guard"])).metrics) == 3


def test_the_manual_s_example_on_a_server_that_is_restarted(cli, experiment_file, simulate, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "flower.md").read_text()
    (source,) = (b for b in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "def momentum" in b)
    (tmp_path / "mine.py").write_text(source)
    named = {"strategy.name": "mine.py:momentum", "strategy.options.beta": 0.5, "data.clients": 3}
    for rounds in 1, 3:
        server, address = cli.server(experiment_file, tmp_path / "served", named | {"rounds": rounds})
        for command in [*cli.clients(address, tmp_path / "clients"), server]:
            command.exits(0)
    ours = simulate({"strategy": {"name": "fedavgm", "momentum": 0.5}})
    assert_same_weights(fedort.Run(tmp_path / "served").weights(), ours.weights(), 1e-6)


def test_a_skipped_round_leaves_the_model_as_it_was(simulate, experiment_file):
    run = simulate(
        {"rounds": 1}, strategy=strategy(flower.Bulyan(num_malicious_nodes=1, min_available_nodes=9))
    )
    assert_same_weights(run.weights(), to_arrays(initial_arrays(experiment_file)))


def test_it_takes_compressed_updates_but_no_secret_ones(simulate):
    halved = {"compression.upload": "fp16"}
    theirs = simulate(halved, strategy=strategy(flower.FedAvg()))
    assert_same_weights(theirs.weights(1), simulate(halved, "ours").weights(1), 1e-6)
    with pytest.raises(fedort.InputError, match="secure aggregation does not go with a reducer"):
        simulate({"privacy.secure_aggregation": True}, "secure", strategy=strategy(flower.FedAvg()))


def altered(configure=None, aggregate=None):
    class Altered(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            return (configure and configure(messages, config, grid)) or messages

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return aggregate(arrays) if aggregate else arrays, metrics

    return strategy(Altered())


def wait(messages, config, grid):
    while len(grid.get_node_ids()) < 4:
        pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: flower.FedAvg(), "pass Flower's through fedort.flower.strategy"),
        (lambda: strategy(flower.FedAvg), "not the class flwr"),
        (lambda: strategy(flower.FedAvg(fraction_train=0.5)), "fraction_train=0.5 .* round.clients"),
        (lambda: strategy(flower.FedAvg(min_train_nodes=4)), "Flower's FedAvg needs at least 4 updates"),
        (lambda: strategy(flower.FedAvg(weighted_by_key="score")), "Missing required key `score`"),
        (
            lambda: strategy(flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1, 1, 3)),
            "sends clients clipping_norm",
        ),
        (lambda: altered(lambda messages, config, grid: messages[1:]), "made 2 messages for the round's 3"),
        (lambda: altered(lambda messages, config, grid: config.update(lr=1)), "sends clients lr"),
        (lambda: altered(lambda messages, *_: messages[0].content["arrays"].clear()), "other arrays"),
        (lambda: altered(lambda messages, config, grid: grid.send_and_receive([])), "node ids and no more"),
        (lambda: altered(wait), "waits for more nodes"),
        (lambda: altered(aggregate=lambda arrays: {"w1": arrays["w1"]}), "b1, b2, w2 differ"),
    ],
)
def test_what_does_not_carry_over_is_refused(simulate, monkeypatch, make, message):
    if "waits" in message:
        monkeypatch.setattr("fedort.flower.cohort.PATIENCE", 0.1)
    with pytest.raises(fedort.InputError, match=message):
        simulate(strategy=make())
