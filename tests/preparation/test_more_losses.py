"""The weighted BCE, focal, Dice and Cox losses follow their papers' equations.

`prepare` checks their gradients.
"""

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

import fedort
from fedort.config.settings import Loss
from fedort.config.validation import convert
from tests.support.bundles import randn
from tests.support.graphs import N, parse, prepare

RANDOM = np.random.default_rng(0)
FLAGS, LABELS = RANDOM.integers(2, size=(9, 3)), RANDOM.integers(3, size=9)
MASKS, SURVIVAL = RANDOM.integers(3, size=(9, 4, 5)), np.stack([RANDOM.integers(4, size=9), FLAGS[:, 0]], 1)


def weighted_bce(z, t):
    return -np.mean([2, 1, 5] * t * np.log(expit(z)) + (1 - t) * np.log(expit(-z)))


def sigmoid_focal(z, t):
    p = np.where(t, expit(z), expit(-z))
    return -np.mean(np.where(t, 0.25, 0.75) * (1 - p) ** 2 * np.log(p))


def softmax_focal(z, t):
    p = softmax(z, axis=1)[np.arange(len(t)), t]
    return -np.mean((1 - p) ** 0.5 * np.log(p))


def dice(p, t):
    return np.mean(1 - (2 * (p * t).sum((2, 3)) + 1e-5) / ((p + t).sum((2, 3)) + 1e-5))


def cox(z, t):
    return np.mean([event * (logsumexp(z[t[:, 0] >= time]) - z[at, 0]) for at, (time, event) in enumerate(t)])


CASES = {
    "pos_weight": ({"kind": "bce", "pos_weight": [2, 1, 5]}, (3,), FLAGS, weighted_bce),
    "sigmoid focal": ({"kind": "focal", "alpha": 0.25}, (1,), FLAGS[:, :1], sigmoid_focal),
    "softmax focal": ({"kind": "focal", "gamma": 0.5}, (3,), LABELS, softmax_focal),
    "softmax dice": (
        "dice",
        (3, 4, 5),
        MASKS,
        lambda z, t: dice(softmax(z, axis=1), np.moveaxis(np.eye(3)[t], 3, 1)),
    ),
    "sigmoid dice": ("dice", (1, 4, 5), MASKS[:, None] % 2, lambda z, t: dice(expit(z), t)),
    "cox": ("cox", (1,), SURVIVAL, cox),
}


@pytest.mark.parametrize("name", CASES)
def test_a_loss_is_its_equation_and_falls(name, tmp_path):
    loss, shape, target, equation = CASES[name]
    bundle = prepare(
        parse("y = Mul(x, w)", {"x": (N, *shape)}, {"w": shape}),
        tmp_path,
        train=("w",),
        loss=convert(loss, tuple[Loss, ...]),
    )
    trainer, data = fedort.Trainer(bundle.folder, lr=0.1), {"x": randn(9, *shape), "target": target}
    before = trainer.evaluate(data)["loss"]
    assert before == pytest.approx(
        equation(data["x"] * trainer.get_vector().reshape(shape), target), rel=1e-5
    )
    trainer.fit(data, epochs=3)
    assert trainer.evaluate(data)["loss"] < before
    assert bundle.index.couples_examples == (name == "cox")
