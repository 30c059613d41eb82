"""NaN and infinity in elements that nothing selects leave the gradient finite, and right."""

import numpy as np
import pytest

import fedort
from tests.support.engines import ENGINES
from tests.support.graphs import N, assert_close, coefficients, parse, prepare

X = np.float32([[-2, 0, 0.5, 200], [0, 0, 0, 0], [-1, -3, -0.5, -200]])
W = np.float32([1.1, 0.9, 1.2, 0.8])
INFINITY = {"inf": np.array(np.inf, np.float32)}


def positive(a, slope):
    return np.where(a > 0, slope(np.where(a > 0, a, 1)), 0)


# What follows a = x · w, and dy/da.
ELEMENTWISE = {
    "b = Log(a) y = Where(above, b, 0.0)": lambda a: positive(a, lambda a: 1 / a),
    "b = Sqrt(a) y = Where(above, b, 0.0)": lambda a: positive(a, lambda a: 0.5 / np.sqrt(a)),
    "b = Pow(a, 1.5) y = Where(above, b, 0.0)": lambda a: positive(a, lambda a: 1.5 * np.sqrt(a)),
    "b = Reciprocal(a) y = Where(above, b, 0.0)": lambda a: positive(a, lambda a: -(a**-2)),
    "b = Div(1.0, a) y = Where(above, b, 0.0)": lambda a: positive(a, lambda a: -(a**-2)),
    "b = Log(a) c = Mul(a, b) y = Where(above, c, 0.0)": lambda a: positive(a, lambda a: np.log(a) + 1),
    "b = Log(a) c = Tanh(b) y = Where(above, c, 0.0)": lambda a: positive(
        a, lambda a: 4 * a / (a * a + 1) ** 2
    ),
    "b = Exp(a) y = Where(above, a, b)": lambda a: np.exp(np.minimum(a, 0)),
    "r = Relu(a) b = Log(r) y = Clip(b, -100.0)": lambda a: positive(a, lambda a: 1 / a),
    "r = Abs(a) b = Log(r) y = Max(b, -100.0)": lambda a: np.where(a == 0, 0, 1 / np.where(a == 0, 1, a)),
}


def gradients(body, folder):
    model = parse(f"a = Mul(x, w) above = Greater(x, 0.0) {body}", {"x": (N, 4)}, {"w": W} | INFINITY)
    bundle = prepare(model, folder, train=("w",))
    for engine in ENGINES:
        trainer = fedort.Trainer(bundle.folder, engine=engine)
        assert np.isfinite(trainer.backward({"x": X}))
        yield trainer.gradients["w"]


@pytest.mark.parametrize("body", ELEMENTWISE)
def test_an_unselected_branch(body, tmp_path):
    slopes = ELEMENTWISE[body](X.astype(np.float64) * W)
    for found in gradients(body, tmp_path):
        assert_close(found, (coefficients(X.shape) * slopes * X).sum(axis=0))


@pytest.mark.parametrize(
    "ending",
    [
        "p = Softmax(m) bad = IsNaN(p) y = Where(bad, 0.0, p)",
        "l = LogSoftmax(m) p = Exp(l) bad = IsNaN(p) y = Where(bad, 0.0, p)",
        "z = ReduceLogSumExp(m, [1]) l = Sub(m, z) p = Exp(l) y = Where(hidden, 0.0, p)",
    ],
)
def test_a_row_that_is_masked_throughout(ending, tmp_path):
    start = (
        "hidden = Greater(0.0, x) low = Neg(inf) bias = Where(hidden, low, 0.0) s = Tanh(a) m = Add(s, bias)"
    )
    s, g = np.tanh(X.astype(np.float64) * W), coefficients(X.shape)
    e = np.exp(s) * (X >= 0)
    p = e / np.maximum(e.sum(axis=1, keepdims=True), 1e-300)
    of_scores = p * (g - (g * p).sum(axis=1, keepdims=True))
    for found in gradients(f"{start} {ending}", tmp_path):
        assert_close(found, (of_scores * (1 - s * s) * X).sum(axis=0))
