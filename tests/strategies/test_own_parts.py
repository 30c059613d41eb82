"""A user's strategy and callbacks, as the manual shows them."""

import re
from pathlib import Path

import numpy as np
import pytest

import fedort
from fedort.strategies import Buffered, ControlVariates, Median, Proximal, Strategy, TrimmedMean
from tests.support import papers
from tests.support.federation import assert_same_weights

MANUAL = (Path(__file__).parents[2] / "docs" / "strategies.md").read_text()
SIGNED, _, WATCH = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
NAMED = {"strategy": {"name": "signed:signed", "options": {"lr": 0.02}}, "callbacks": ["watch.py:norm"]}


class Signed(papers.Paper):
    def step(self, number, began):
        deltas = np.array([self.train(client, number)[0] for client in began])
        norms = np.linalg.norm(deltas, axis=1, keepdims=True)
        self.m = (self.m + (deltas * np.minimum(1, np.median(norms) / norms)).mean(axis=0)) / 2
        return 0.02 / number**0.5 * np.sign(self.m)


@pytest.fixture
def examples(experiment_file, tmp_path):
    (tmp_path / "signed.py").write_text(SIGNED)
    (tmp_path / "watch.py").write_text(WATCH)


def assert_signed(run, clients=("ada", "bob", "cyd")):
    history = Signed("fedprox").run([clients] * 3)
    assert_same_weights(run.weights(), history[-1], 1e-6)
    norms = [np.linalg.norm(papers.flat(weights)) for weights in history]
    assert [line["norm"] for line in run.metrics] == pytest.approx(norms)


def test_by_import_path_and_across_a_resume(examples, simulate):
    simulate(NAMED | {"rounds": 2})
    assert_signed(simulate(NAMED))
    with pytest.raises(fedort.InputError, match=r"strategy\.options\.lr was 0\.02 and is now 0\.5"):
        simulate(NAMED | {"strategy.options.lr": 0.5})


def test_over_grpc(examples, cli, experiment_file, tmp_path):
    overrides = {"strategy.name": "signed:signed", "strategy.options.lr": 0.02, "callbacks": "watch:norm"}
    server, address = cli.server(experiment_file, tmp_path / "run", overrides | {"data.clients": 3})
    for command in [*cli.clients(address, tmp_path / "clients"), server]:
        command.exits(0)
    assert_signed(fedort.Run(tmp_path / "run"))


def test_from_python(simulate):
    exec(SIGNED + WATCH, names := {"__name__": "builtins"})
    simulate({"rounds": 1}, strategy=names["signed"](0.02), callbacks=[names["norm"]])
    assert_signed(simulate(strategy=names["signed"](0.02), callbacks=[names["norm"]]))
    with pytest.raises(fedort.InputError, match=r"strategy\.name was .*lr=0\.02.* and is now .*lr=0\.5"):
        simulate(strategy=names["signed"](0.5))


def test_a_callback_ends_a_run_until_it_is_extended(simulate):
    def stop(round):
        if round.number == 2:
            round.stop()

    for _ in range(2):
        run = simulate({"rounds": 4, "eval_every": 9}, callbacks=[stop])
        assert [("test_loss" in line, line.get("stopped")) for line in run.metrics] == [
            (False, None),
            (True, "by a callback"),
        ]
    assert len(simulate({"rounds": 5}, callbacks=[stop]).metrics) == 5


class Wrong:
    def step(self, aggregate, state):
        return aggregate.delta[1:]

    def reduce(self, updates):
        return 1 / 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": Strategy(server_rule=Wrong())}, r"must return 83 values, not shape \(82\)"),
        (
            {"strategy": Strategy(reducer=Wrong())},
            r"reducer failed at .*test_own_parts.py, line \d+: ZeroDiv",
        ),
        ({"callbacks": [lambda round: round.metrics.update(mine=np.nan)]}, "the metric mine to nan"),
        ({"callbacks": [lambda round: round.weights["w1"].fill(0)]}, "read-only"),
        ({"strategy": Strategy(server_rule=Wrong)}, "must be an object with a method step"),
        ({"strategy": Strategy(local_rule=Wrong())}, "pass your own as algorithm"),
        ({"strategy": Strategy(local_rule=ControlVariates())}, "weighted=False"),
        ({"strategy": Strategy(reducer=Median(), buffered=Buffered())}, "start from different weights"),
        ({"strategy": Strategy(reducer=TrimmedMean(0.5))}, r"TrimmedMean\.trim: expected a number < 0\.5"),
        ({"strategy": Strategy(buffered=Buffered(concurrency=-1))}, r"Buffered\.concurrency"),
        ({"strategy": Strategy(), "overrides": {"strategy.server_lr": 2}}, "server_lr would have no effect"),
        ({"strategy": "fedavg"}, "must be a fedort.strategies.Strategy"),
    ],
)
def test_faulty_parts_are_named(simulate, options, message):
    with pytest.raises(fedort.InputError, match=message):
        simulate(**options)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"name": "absent:f"}, "No module named 'absent'"),
        ({"name": "absent.py:f"}, "absent.py: No such file"),
        ({"name": "signed:singed"}, "did you mean signed"),
        ({"name": "signed:ClippedMean"}, "must give a Strategy or an Algorithm, not ClippedMean"),
        ({"name": "signed:signed", "options": {"rate": 1}}, "unexpected keyword argument 'rate'"),
        ({"name": "signed:signed", "mu": 1}, "mu belongs to fedprox"),
    ],
)
def test_a_bad_reference_is_named(examples, simulate, strategy, message):
    with pytest.raises(fedort.InputError, match=message):
        simulate({"strategy": strategy})


def test_a_plain_class_is_known_by_its_attributes(simulate):
    class Scaled:
        def __init__(self, lr):
            self.lr = lr

        def step(self, aggregate, state):
            return self.lr * aggregate.delta

    simulate({"rounds": 1}, strategy=Strategy(server_rule=Scaled(1), local_rule=Proximal(np.float64(0.1))))
    with pytest.raises(fedort.InputError, match=r"Scaled\(lr=1\).* is now .*Scaled\(lr=50\)"):
        simulate(strategy=Strategy(server_rule=Scaled(50), local_rule=Proximal(0.1)))
