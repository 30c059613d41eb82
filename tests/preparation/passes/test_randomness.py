"""Seeded Dropout and noise. The models are y = w · noise, so that the gradient of w shows each draw."""

import math

import numpy as np
import pytest

import fedort
from tests.support.bundles import prepared, write_model
from tests.support.graphs import N, assert_close, coefficients, parse, prepare, score

COUNT = 20_000
ONES = {"x": np.ones((1, COUNT), np.float32)}
ERROR = 5 / math.sqrt(COUNT)  # five standard errors of a correlation, or of a mean with unit variance
SOURCES = {
    "dropout": "Dropout(x, 0.3, True)",
    "normal": "RandomNormalLike<mean=1.0, scale=2.0>(x)",
    "uniform": "RandomUniformLike<low=-1.0, high=3.0>(x)",
}


def bundle(source, folder, opset=21):
    body = f"a = {source} b = {source} p = Mul(a, w) q = Mul(b, v) y = Sum(p, q, x)"
    weights = dict.fromkeys("wv", np.full(COUNT, 0.5, np.float32))
    return prepare(parse(body, {"x": (N, COUNT)}, weights, opset), folder, train=("w", "v")).folder


def draws(trainer):
    """One step's noise at each of the two nodes."""
    trainer.backward(ONES)
    factors = np.sin(np.arange(1, COUNT + 1, dtype=np.float32))
    return [trainer.gradients[name] / factors for name in "wv"]


@pytest.mark.parametrize(
    ("source", "opset", "ratio"),
    [
        ("Dropout(x, 0.3, True)", 21, 0.3),
        ('Dropout(x, "", True)', 13, 0.5),
        ("Dropout<ratio=0.8>(x)", 10, 0.8),
        ("Dropout(x, 0.3)", 21, 0),
        ("Dropout(x, 0.3, False)", 21, 0),
        ("Dropout(x, 0.0, True)", 21, 0),
    ],
)
def test_dropout_drops_its_ratio_and_rescales_the_rest_only_in_training(source, opset, ratio, tmp_path):
    trainer = fedort.Trainer(bundle(source, tmp_path, opset))
    noise = draws(trainer)[0]
    assert abs((noise == 0).mean() - ratio) <= ERROR * math.sqrt(ratio * (1 - ratio))
    np.testing.assert_allclose(noise[noise != 0], 1 / (1 - ratio), rtol=1e-2)
    assert abs(trainer.evaluate(ONES)["loss"] - score(2.0 * ONES["x"])) < 1e-2


def test_the_gradient_uses_the_mask_that_the_loss_did(tmp_path):
    model = parse("a = Mul(x, w) y = Dropout(a, 0.5, True)", {"x": (N, 64)}, {"w": (64,)})
    trainer = fedort.Trainer(prepare(model, tmp_path, train=("w",)).folder)
    loss = trainer.backward({"x": np.ones((1, 64), np.float32)})
    assert set(np.round(trainer.gradients["w"] / coefficients((64,)), 3)) == {0, 2}
    assert_close(loss, trainer.gradients["w"] @ trainer.weights["w"])


@pytest.mark.parametrize(
    ("source", "cumulative"),
    [
        (SOURCES["normal"], lambda v: 0.5 + 0.5 * math.erf((v - 1) / 2 / math.sqrt(2))),
        (f"RandomNormal<shape=[{COUNT}]>()", lambda v: 0.5 + 0.5 * math.erf(v / math.sqrt(2))),
        (SOURCES["uniform"], lambda v: (v + 1) / 4),
        (f"RandomUniform<shape=[1, {COUNT}]>()", lambda v: v),
    ],
)
def test_noise_has_the_distribution_that_its_node_asks_for(source, cumulative, tmp_path):
    noise = np.sort(draws(fedort.Trainer(bundle(source, tmp_path)))[0])
    distance = np.abs(np.vectorize(cumulative)(noise) - np.linspace(0, 1, COUNT)).max()
    assert distance < 2.3 / math.sqrt(COUNT)  # Kolmogorov and Smirnov's bound, at one in 20,000


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_noise_is_independent_and_depends_on_the_seed_alone(source, tmp_path):
    folder = bundle(source, tmp_path)
    trainer, twin, other = (fedort.Trainer(folder, seed=seed) for seed in (1, 1, 2))
    first, second, elsewhere = draws(trainer), draws(trainer), draws(other)
    neighbours = [np.roll(first[0], lag) for lag in (1, 2, 3, 64, 256)]
    correlations = np.corrcoef([*first, *second, *elsewhere, *neighbours])
    assert np.abs(correlations - np.eye(len(correlations))).max() < ERROR
    np.testing.assert_array_equal([draws(twin), draws(twin)], [first, second])


def test_bernoulli_gives_one_with_the_probability_in_its_input(tmp_path):
    trainer = fedort.Trainer(bundle("Bernoulli(x)", tmp_path))
    trainer.backward({"x": ONES["x"] / 4})
    assert abs((trainer.gradients["w"] != 0).mean() - 0.25) < ERROR * math.sqrt(0.25 * 0.75)


def test_multinomial_draws_from_the_softmax_of_each_row(tmp_path):
    """The loss is the mean of the rows that are drawn, so a row's gradient is its class's share."""
    text = """(float[n, 3] x) => (float[n, 50] y) { i = Multinomial<sample_size=50>(x) y = Gather(w, i) }"""
    path = write_model(tmp_path, text, {"w": np.ones(3, np.float32)})
    trainer, shares = (
        fedort.Trainer(prepared(tmp_path, path, loss="l1", train="w")),
        np.array([0.1, 0.2, 0.7]),
    )
    trainer.backward((np.tile(np.log(shares, dtype=np.float32), (400, 1)), np.zeros((400, 50), np.float32)))
    assert (abs(trainer.gradients["w"] - shares) < 4 * np.sqrt(shares * (1 - shares) / 20_000)).all()
