import pytest

from fedort import Experiment
from fedort.rounds.stopping import Watch


def watch(values, name="test_loss", **stopping):
    table = {"rounds": 9, "model": {"name": "mlp"}, "data": {"test": "test.npz"}, "stopping": stopping}
    lines = [
        {"round": at, "train_loss": at} | ({} if v is None else {name: v}) for at, v in enumerate(values, 1)
    ]
    result = Watch(Experiment.from_dict(table).to_dict(), lines)
    return result.best_round, result.reason_to_stop


@pytest.mark.parametrize(
    ("values", "keys", "best", "stops"),
    [
        ([3, 1, 2, 1], {}, 2, False),
        ([3, 1, 2, 1], {"patience": 2}, 2, True),
        ([3, 1, None, None, 2], {"patience": 2}, 2, False),
        ([3, 4, 2, 4], {"patience": 2}, 3, False),
        ([3, 2.95, 2.92], {"patience": 2, "min_delta": 0.1}, 3, True),
        ([3, 2.95, 2.85], {"patience": 2, "min_delta": 0.1}, 3, False),
        ([3, 2], {"target": 2}, 2, True),
        ([0.5, 0.4], {"name": "test_accuracy", "target": 0.6}, 1, False),
        ([0.5, 0.7], {"name": "test_accuracy", "target": 0.6}, 2, True),
        ([2, 1], {"name": "mine", "metric": "mine"}, 1, False),
        ([2, 1], {"name": "mine", "metric": "mine", "mode": "min"}, 2, False),
        ([None], {"patience": 1}, None, False),
    ],
)
def test_the_best_round_and_when_to_stop(values, keys, best, stops):
    found, reason = watch(values, **keys)
    assert (found, bool(reason)) == (best, stops)
