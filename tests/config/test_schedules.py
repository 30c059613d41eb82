import pytest

from fedort import Experiment
from fedort.config.settings import LocalSettings, LrSchedule


@pytest.mark.parametrize(
    ("keys", "factors"),
    [
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"kind": "linear", "rounds": 4}, [1, 0.75, 0.5, 0.25, 0.25]),
        ({"kind": "cosine", "rounds": 3, "final": 0.2}, [1, 0.8, 0.4, 0.4]),
        ({"kind": "cosine", "rounds": 4, "warmup": 2}, [0.5, 1, 1, 0.5]),
        ({"kind": "exponential", "factor": 0.5}, [1, 0.5, 0.25]),
        ({"kind": "step", "every": 2}, [1, 1, 0.1, 0.1, 0.01]),
    ],
)
def test_learning_rates(keys, factors):
    schedule = LrSchedule(**keys).resolved()
    assert [schedule.at(number + 1) for number in range(len(factors))] == pytest.approx(factors)


def test_examples_seen():
    assert LocalSettings(steps=4, batch_size=4).examples_seen(10) == 4 + 4 + 2 + 4
    assert LocalSettings(epochs=3, batch_size=4).examples_seen(10) == 30


def test_choosing_another_kind_drops_the_old_one_s_keys():
    strategy = {"name": "fedprox", "mu": 1, "server_lr": 0.5}
    table = {"rounds": 1, "model": {"name": "mlp"}, "strategy": strategy, "data": {"partition": "dirichlet"}}
    changed = Experiment.from_dict(table).override({"strategy.name": "fedadam", "data.partition.alpha": 2})
    assert (changed.strategy.mu, changed.strategy.server_lr, changed.data.partition.kind) == (
        None,
        0.5,
        "dirichlet",
    )
