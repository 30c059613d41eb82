"""A dataset's own random augmentation, in a simulation."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fedort
from fedort.config.settings import DataSettings, LocalSettings
from fedort.data.partition.population import Virtual
from fedort.rounds.messages import Task
from tests.support import federation
from tests.support.data import classifier
from tests.support.datasets import Jittered
from tests.support.federation import assert_same_weights, untimed

SHARED = np.random.default_rng()
TASK = Task("train", 1, 7, LocalSettings(epochs=3))


def nested(generator):
    """A generator as deep as it lies in a transform within a Compose."""
    compose = SimpleNamespace(transforms=[SimpleNamespace(generator=generator)])
    return lambda: compose.transforms[0].generator.random()


class Rows(Jittered):
    def __getitem__(self, at):
        x, y = super().__getitem__(at)
        return dict(zip("abcdef", x.tolist(), strict=True)) | {"label": int(y)}


DATASETS = {
    "seeded by the client": Jittered,
    "unseeded": lambda client: Jittered(client, np.random.default_rng().random),
    "Python's": lambda client: Jittered(client, lambda: random.random()),
    "NumPy's": lambda client: Jittered(client, lambda: np.random.rand()),
    "a module's": lambda client: Jittered(client, lambda: SHARED.random()),
    "a Random's method": lambda client: Jittered(client, random.Random().random),
    "a nested Random": lambda client: Jittered(client, nested(random.Random())),
    "a nested RandomState": lambda client: Jittered(client, nested(np.random.RandomState(client))),
    "a partial's": lambda client: Jittered(
        client, partial(np.random.Generator.random, np.random.default_rng())
    ),
    "rows": Rows,
}


def population(make):
    return Virtual(make, DataSettings(clients=2), classifier(6, classes=3), None)


def draws(clients, rounds=(1, 2), seed=7):
    """The noise that each example gets in each epoch, for two clients."""
    seen = []
    for number in rounds:
        for at, client in enumerate(clients.clients[at] for at in range(2)):
            data, (x, y) = (
                clients.data_for(client, Task("train", number, seed, TASK.local)),
                federation.examples(9, at),
            )
            for _ in range(3):
                epoch = data.take(slice(None)).arrays
                assert epoch["target"].tolist() == y.tolist()
                np.testing.assert_allclose(
                    np.ptp(epoch["x"] - x, axis=1), 0, atol=1e-6
                )  # each is its own row
                seen += (epoch["x"] - x)[:, 0].round(6).tolist()
    return seen


@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_draws_are_new_in_each_epoch_and_follow_from_the_seed(make, caplog):
    first, again = population(make), population(make)
    seen = draws(first)
    assert len(set(seen)) == len(seen) == 2 * 2 * 3 * 9
    assert draws(again, rounds=[2]) == seen[54:]  # as on resuming
    assert first.digest == again.digest
    assert not set(draws(first, seed=8)) & set(seen)
    assert "cannot seed" not in caplog.text


def test_the_program_s_generators_are_put_back():
    def states():
        return random.getstate(), repr(np.random.get_state()), SHARED.bit_generator.state

    before = states()
    draws(
        population(
            lambda client: Jittered(client, lambda: random.random() + np.random.rand() + SHARED.random())
        )
    )
    assert states() == before


def test_the_workers_train_on_each_reading_in_turn(simulate):
    given, ends = [], []
    keys = {"data.clients": 1, "local.batch_size": 9, "rounds": 2, "local.epochs": 3}
    run = simulate(keys, data=partial(Jittered, given=given), on_round=lambda _: ends.append(len(given)))
    weights, y = federation.initial_weights(), federation.examples(9, 0)[1]
    per_epoch = (ends[1] - ends[0]) // 3
    for end in ends:
        for start in range(end - 3 * per_epoch, end, per_epoch):
            items = dict(given[start : start + per_epoch])  # the first item is also fetched to see its form
            slopes = federation.gradients(weights, np.stack([items[at] for at in range(9)]), y)
            weights = {name: value - 0.1 * slopes[name] for name, value in weights.items()}
    assert_same_weights(run.weights(), weights, 1e-6)


@pytest.mark.parametrize(
    ("task", "readings"),
    [
        (Task("train", 1, 7, LocalSettings(steps=3, batch_size=4)), 1),
        (Task("train", 1, 7, LocalSettings(steps=4, batch_size=4)), 2),
        (Task("train", 1, 7, LocalSettings(steps=3, batch_size=4), holdout=0.6), 3),
        (Task("evaluate", 1, 7, TASK.local), 1),
    ],
)
def test_there_is_a_reading_for_each_pass_and_only_of_what_varies(task, readings):
    arrays = population(Jittered).readings_for("client-0", task).arrays
    assert (len(arrays["x"]), len(arrays["target"])) == (readings, 1)


def test_neither_workers_nor_a_resume_nor_the_way_of_naming_it_change_a_bit(simulate, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy\nfrom tests.support.datasets import Jittered\n"
        "def data(client): return Jittered(client, numpy.random.default_rng().random)"
    )
    keys = {"data.clients": 3, "data.holdout": 0.3, "data.standardize": True, "fleet.faulty": "label-flip"}
    whole = simulate(keys, "whole", workers=2, data=DATASETS["unseeded"])
    simulate(keys | {"data.train": "own.py:data", "rounds": 1})
    resumed = simulate(keys | {"data.train": "own.py:data"})
    assert_same_weights(resumed.weights(), whole.weights())
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    with pytest.raises(fedort.InputError, match=r"data\.train has other content"):
        simulate(keys, data=lambda client: Jittered(client + 1))


def test_a_generator_out_of_reach_still_augments_with_a_warning(caplog):
    def make(client):
        return Jittered(client, lambda: np.random.default_rng().random())

    clients = population(make)
    assert "will not repeat" in caplog.text
    assert len(set(draws(clients))) > 100
    assert clients.digest == population(make).digest


def test_other_examples_each_time_are_still_refused():
    with pytest.raises(fedort.InputError, match="other data the second time"):
        population(lambda _: Jittered(None))


def test_a_failing_item_names_its_line():
    with pytest.raises(
        fedort.InputError, match=r"reading the data of client-0 failed at .*line \d+: ZeroDiv"
    ):
        population(lambda client: Jittered(client, lambda: 1 / 0))
