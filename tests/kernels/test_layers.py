"""Normalization, activations, the loss and recurrent layers, against their equations in float64.

A gradient is compared with a central difference of the equation, along a random direction.
"""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedort.engine.kernels import OPERATIONS
from tests.support.bundles import randn


def assert_near(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))


def assert_gradients(function, arrays, incoming, gradients):
    for at, gradient in enumerate(gradients):
        direction = randn(*arrays[at].shape, seed=9).astype(float)
        above, below = (
            function(*(a + step * direction if i == at else a.astype(float) for i, a in enumerate(arrays)))
            for step in (1e-7, -1e-7)
        )
        expected = ((above - below) * incoming).sum() / 2e-7
        assert (gradient * direction).sum() == pytest.approx(
            expected, abs=2e-4 * max(float(np.linalg.norm(gradient)), 1)
        )


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@given(
    st.integers(2, 300),
    st.integers(1, 7),
    st.integers(1, 9),
    st.sampled_from(["batch", "example", "none"]),
    st.booleans(),
)
@settings(max_examples=25)
@example(700, 3, 11, "example", True)  # several chunks in each example
def test_normalization(kernel, pixels, groups, size, over, has_residual):
    def equation(x, scale, bias, residual=0):
        x, axes = x.reshape(3, pixels, groups, size), (1, 3) if over == "example" else (0, 1, 3)
        if over != "none":
            x = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)
        return np.clip(x.reshape(3, pixels, -1) * scale + bias + residual, -1, 2)

    shape = (3, pixels, groups * size)
    arrays = [randn(*shape) + 3, randn(shape[2]), randn(shape[2], seed=1), randn(*shape, seed=1)][
        : 3 + has_residual
    ]
    own = {"groups": groups * (over != "none"), "per_example": int(over == "example"), "epsilon": 1e-3}
    own |= {"low": -1.0, "high": 2.0}
    y, *statistics = kernel("Normalize", *arrays, outputs=3, **own)
    assert_near(y, equation(*(a.astype(float) for a in arrays)))
    g = randn(*shape, seed=2)
    gradients = kernel("NormalizeGradient", g, *arrays[:3], *statistics, *arrays[3:], outputs=4, **own)
    assert_gradients(equation, arrays, g, gradients[: len(arrays)])


def test_the_variance_survives_a_large_mean(kernel):
    x = randn(5000, 3) + np.float32(1000)
    _, mean, variance = kernel("Normalize", x, *np.ones((2, 3), np.float32), outputs=3, groups=3)
    np.testing.assert_allclose(mean[0], x.mean(0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(variance[0], x.var(0, dtype=float), rtol=1e-3)


@pytest.mark.parametrize("shape", [(5, 3), (2, 300, 77), (40, 1024)])
def test_layer_normalization(kernel, shape):
    def equation(x, scale, bias):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3) * scale + bias

    arrays, g = [randn(*shape) + 2, randn(shape[-1]), randn(shape[-1], seed=1)], randn(*shape, seed=1)
    assert_near(
        kernel("LayerNormalization", *arrays, epsilon=1e-3), equation(*(a.astype(float) for a in arrays))
    )
    assert_gradients(
        equation, arrays, g, kernel("LayerNormalizationGradient", g, *arrays[:2], outputs=3, epsilon=1e-3)
    )


@pytest.mark.parametrize("classes", [2, 16, 1003])
def test_log_likelihood(kernel, classes):
    x, labels, g = (
        30 * randn(3, 20, classes) - 500,
        np.arange(-30, 30).reshape(3, 20, 1) % classes - 1,
        randn(3, 20, 1),
    )
    x[0, 0, labels[0, 0] - 1] = -np.inf
    log_p = x - np.logaddexp.reduce(x.astype(float), -1, keepdims=True)
    y, kept = kernel("LogLikelihood", x, labels, outputs=2)
    assert_near(y, np.take_along_axis(log_p, labels, -1), 1e-6)
    is_label = np.arange(classes) == labels % classes
    assert_near(kernel("LogLikelihoodGradient", g, x, labels, kept), g * (is_label - np.exp(log_p)), 1e-6)
    with pytest.raises(Exception, match="label is out of range"):
        kernel("LogLikelihood", x, labels + classes, outputs=2)


@pytest.mark.parametrize(
    ("operation", "function", "slope"),
    [
        ("Sigmoid", sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
        ("Tanh", np.tanh, lambda x: 1 - np.tanh(x) ** 2),
        ("Erf", np.vectorize(math.erf), lambda x: np.exp(-x * x) * 2 / math.sqrt(math.pi)),
        ("Relu", lambda x: np.maximum(x, 0), lambda x: x > 0),
    ],
)
def test_a_function_of_one_element_is_right_to_rounding(kernel, operation, function, slope):
    sizes = np.concatenate([np.geomspace(1e-20, 1e18, 9000), np.linspace(0, 10, 20001)])
    x, program = np.concatenate([sizes, -sizes]).astype(np.float32), [OPERATIONS.index(operation), 0, 0]
    np.testing.assert_allclose(
        kernel("Pointwise", x, program=program), function(x.astype(float)), 1e-6, 1e-37
    )
    found = kernel("PointwiseGradient", np.ones_like(x), x, program=program)
    np.testing.assert_allclose(found, slope(x.astype(float)), 0, 5e-7)
    assert np.isnan(kernel("Pointwise", np.float32([np.nan]), program=program))


@pytest.mark.parametrize("gates", [3, 4], ids=["GRU", "LSTM"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 3), (29, 41)])
def test_a_recurrent_layer(kernel, gates, batch, hidden):
    def equation(given, state, weight):
        h, c, outputs = state[:, :hidden], state[:, hidden:], []
        for x in given:
            own, recurred = np.split(x, gates, 1), np.split(h @ weight.T + bias, gates, 1)
            first, second, third = (sigmoid(a + b) for a, b in zip(own[:3], recurred, strict=False))
            if gates == 4:
                c = third * c + first * np.tanh(own[3] + recurred[3])
                h = second * np.tanh(c)
            else:
                h = (1 - first) * np.tanh(own[2] + second * recurred[2]) + first * h
            outputs.append(h)
        return np.hstack([*outputs, h, c])

    given, state = randn(5, batch, gates * hidden), randn(batch, (gates - 2) * hidden)
    weight, bias = 0.3 * randn(gates * hidden, hidden), randn(gates * hidden)
    y, final, saved = kernel("Recurrent", given, weight, bias, state, outputs=3)
    assert_near(np.hstack([*y, final]), equation(given, state.astype(float), weight))
    g, of_final = randn(*y.shape, seed=1), randn(*final.shape, seed=2)
    gradients = kernel("RecurrentGradient", g, of_final, saved, weight, outputs=3)
    assert_gradients(equation, [given, state, weight], np.hstack([*g, of_final]), gradients[:2])


@given(st.integers(1, 30), st.integers(1, 70), st.integers(1, 70), st.integers(1, 20))
@settings(max_examples=15)
def test_a_low_rank_correction(kernel, rows, inputs, outputs, rank):
    x, shared, multiple, scales = (
        randn(3, rows, inputs),
        randn(3 * rows, outputs),
        randn(3, 1, 1),
        randn(3, 1, rank),
    )
    near, far = randn(3, 20, inputs), randn(3, 20, outputs, seed=1)
    expected = (
        multiple * shared.reshape(3, rows, -1)
        + (x.astype(float) @ near[:, :rank].mT * scales) @ far[:, :rank]
    )
    assert_near(kernel("LowRank", x, shared, multiple, near, scales, far), expected)


# Each operator's inputs, as a letter for each axis, its number of outputs, and its attributes.
SIGNATURES = {
    "Conv": ("nhwc ockk o", 1, {}),
    "ConvInputGradient": ("nhwo nhwc ockk", 1, {"pads": [1] * 4}),
    "ConvWeightGradient": ("nhwo nhwc ockk", 1, {"pads": [1] * 4}),
    "MaxPoolGradient": ("nhwc nhwc", 1, {"kernel_shape": [1, 1]}),
    "Normalize": ("nhc c c nhc", 3, {"groups": 2}),
    "NormalizeGradient": ("nhc nhc c c o o nhc", 4, {"groups": 2}),
    "LayerNormalizationGradient": ("nc nc c", 3, {}),
    "Recurrent": ("hng go g nc", 3, {}),
    "RecurrentGradient": ("hno nc hns go", 3, {}),
    "PointwiseGradient": ("nc nc", 1, {"program": [1, 0, 0]}),
    "LowRank": ("onc cs o owc oik ows", 1, {}),
}
SIZES = {"n": 2, "h": 5, "w": 6, "c": 4, "o": 2, "k": 3, "g": 8, "s": 10, "i": 1}


@pytest.mark.parametrize("operator", SIGNATURES)
def test_an_input_of_another_size_is_an_error(kernel, operator):
    inputs, outputs, attributes = SIGNATURES[operator]
    arrays = [randn(*map(SIZES.get, axes)) for axes in inputs.split()]
    kernel(operator, *arrays, outputs=outputs, **attributes)
    for at, array in enumerate(arrays):
        for other in array[..., :0], array.ravel()[:1].reshape(()), np.repeat(array, 9, -1):
            with pytest.raises(Exception, match="while running"):
                kernel(operator, *arrays[:at], other, *arrays[at + 1 :], outputs=outputs, **attributes)
    with contextlib.suppress(Exception):  # an empty batch may be refused, but must not end the process
        kernel(
            operator,
            *(randn(*((SIZES | {"n": 0})[a] for a in axes)) for axes in inputs.split()),
            outputs=outputs,
            **attributes,
        )


@pytest.mark.parametrize("program", [[1, 0, 1], [99, 0, 0], [1, -1, 0], [1, 0, 0] * 33])
def test_a_malformed_program_is_an_error(kernel, program):
    with pytest.raises(Exception, match="the program is"):
        kernel("Pointwise", randn(3), program=program)
