"""Random operators are named, and can be switched off in evaluation and in the export."""

import numpy as np
import pytest

import fedort
from tests.support.bundles import exported, index_of, prepared, randn, write_model

X, W = randn(64, 4), randn(4, 3)
CONSTANTS = {"p": np.float32(0.75), "zero": np.float32(0), "backwards": np.array([3, 2, 1, 0])}
DRAW = "u = RandomUniformLike(x) "
# Each makes h from x, and means x times this factor.
AUGMENTATIONS = {
    "n = RandomNormalLike(x) h = Add(x, n)": 1,
    "u = RandomUniformLike<low = 1.0, high = 2.0>(x) h = Mul(x, u)": 1.5,
    DRAW + "c = Less(u, p) flipped = Gather<axis = 1>(x, backwards) h = Where(c, flipped, x)": 1,
    DRAW + "c = Greater(u, p) flipped = Gather<axis = 1>(x, backwards) h = Where(c, x, flipped)": 1,
    DRAW + "c = Less(u, p) m = Cast<to = 1>(c) kept = Mul(x, m) h = Div(kept, p)": 1,
    DRAW + "c = Less(p, u) h = Where(c, zero, x)": 0.75,
    DRAW + "s = Add(p, u) m = Floor(s) kept = Mul(x, m) h = Div(kept, p)": 1,
    "s = Shape(x) e = Expand(p, s) m = Bernoulli(e) h = Mul(x, m)": 0.75,
}


def model(folder, body):
    return write_model(
        folder, f"(float[n, 4] x) => (float[n, 3] y) {{ {body} y = MatMul(h, w) }}", CONSTANTS | {"w": W}
    )


@pytest.mark.parametrize(("body", "factor"), AUGMENTATIONS.items())
def test_noise_stays_on_in_training_only(body, factor, tmp_path):
    trainer = fedort.Trainer(prepared(tmp_path, model(tmp_path, body), loss="mse", random="training"))
    data = (X, factor * X @ W)
    assert trainer.evaluate(data)["loss"] < 1e-10 < 1e-2 < trainer.backward(data)
    np.testing.assert_allclose(fedort.Predictor(exported(trainer, tmp_path))(X), data[1], atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"random": "always"}])
def test_noise_that_stays_on_is_named_unless_it_was_asked_for(settings, tmp_path):
    bundle = prepared(
        tmp_path, model(tmp_path, "[jitter] n = RandomNormalLike(x) h = Add(x, n)"), loss="mse", **settings
    )
    note = "node jitter (RandomNormalLike) is random in evaluation and in the export too; model.random"
    assert any(note in line for line in index_of(bundle).guesses) == (not settings)
    assert fedort.Trainer(bundle).evaluate((X, X @ W))["loss"] > 1


def test_a_sampled_action_becomes_the_likeliest(tmp_path):
    text = "(float[n, 4] x) => (int32[n, 1] action) { scores = MatMul(x, w) action = Multinomial(scores) }"
    bundle = prepared(
        tmp_path, write_model(tmp_path, text, {"w": W}), loss={"output": "scores"}, random="training"
    )
    actions = fedort.Predictor(exported(fedort.Trainer(bundle), tmp_path))(X)
    np.testing.assert_array_equal(actions[:, 0], (X @ W).argmax(axis=1))
