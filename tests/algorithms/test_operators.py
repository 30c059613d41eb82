"""Each traced function against NumPy itself, on a batch of another size than it was traced with."""

import inspect

import numpy as np
import pytest
from onnx import helper

from fedort import algorithms
from fedort.algorithms.tracing.recording import Recording
from fedort.algorithms.tracing.tensor import FUNCTIONS, as_traced
from fedort.algorithms.tracing.vector import Vector
from fedort.engine.runtime import ort
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, empty_model

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3) / 7
UNARY = """absolute ceil copy cos exp expm1 fabs floor isfinite isinf isnan negative ones_like positive ravel
    reciprocal rint round sign sin square tanh transpose zeros_like ndim size argmax argmin sum mean max min
    std var"""
BINARY = """add subtract multiply divide maximum minimum logaddexp less less_equal greater greater_equal equal
    not_equal floor_divide remainder vdot outer"""
LOGICAL = "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
EXPRESSIONS = [
    *(f"np.{name}(x)" for name in UNARY.split()),
    *(f"np.{name}(abs(x))" for name in ("log", "log1p", "log2", "sqrt")),
    *(f"np.{name}(x, y)" for name in BINARY.split()),
    *(f"np.{name}(x > 0, y > 0)" for name in LOGICAL.split()),
    *(f"x.{name}(axis=-1, keepdims=True)" for name in ("sum", "mean", "max", "min", "std", "var")),
    "np.logical_not(x > 0) | np.invert(y > 0)",
    "np.any(x > 1, axis=1) & ~np.all(y > -1, axis=1)",
    "(x > 0) + (y > 0)",
    "(x > 0).sum() + (x > 0).mean()",
    "2 - x / 3 * np.float64(0.5) + MATRIX[:, 0]",
    "np.power(abs(x), y) + 2**x + x**2 + x**3",
    "np.logaddexp(100 * x, -100 * y)",
    "np.logaddexp(-1e9, x) + np.logaddexp(y, -1e9) + np.logaddexp(x, x)",
    *(f"np.{f}(x / {n}) * {n}" for f in ("log1p", "expm1") for n in (20, 10**8)),
    "np.where(x > y, x, 0) + np.clip(y, -0.5, 0.2) + x.clip(min=0)",
    "np.where(labels > 1, labels, -labels) // 2 % 3",
    "labels / 2 + labels.astype(float) + x[:, 0].astype(int)",
    "np.full_like(x, 0.25) + np.broadcast_to(y[0], np.shape(x))",
    "np.linalg.norm(x) + np.linalg.norm(x, axis=1) + np.linalg.norm(x, 1, 1) + np.linalg.norm(x, np.inf, 1)",
    "np.matmul(x, MATRIX) + np.dot(y, MATRIX) + x.dot(MATRIX[:, 0])[:, None]",
    "MATRIX.T @ x.T @ y",
    "np.vdot(x, x) / x.size / x.shape[0]",
    "np.reshape(x, (x.shape[0], 2, 2)).transpose(2, 0, 1).reshape(2, -1)",
    "np.squeeze(np.expand_dims(x, 1)) + x[:, None, :].squeeze(1)",
    "np.concatenate([x, y[:, :2]], axis=1)",
    "np.stack([x, y], axis=-1)[..., 1]",
    "x[1:, ::-1][:-1, 1::2] + x[-1, 2] + x[:, [3, 1]][0]",
    "x[labels % 2] + np.take(y, [3, 0, 0, 1], axis=1)",
    "np.take_along_axis(x, labels[:, None], 1)",
    "np.take(x, labels)",
    "sum(column * at for at, column in enumerate(x.T))",
    "algorithms.softmax(50 * x) + algorithms.log_softmax(x, 0) + algorithms.one_hot(labels, 4)",
    "algorithms.cross_entropy(x, labels) + algorithms.cosine_similarity(x, 0 * y)",
]


def batch(size):
    random = np.random.default_rng(size)
    x, y = random.normal(size=(2, size, 4)).astype(np.float32)
    return {"x": x, "y": y, "labels": random.integers(4, size=size)}


def traced(function, samples, feeds):
    """Trace the function on the samples, and run its graph on the feeds."""
    model = empty_model()
    recording = Recording("a test", graph := ProtoGraph(model.graph, "t/"))
    inputs = {
        name: as_traced(
            recording,
            graph.add_input(None, name, helper.np_dtype_to_tensor_dtype(array.dtype)),
            [sample[name] for sample in samples],
        )
        for name, array in feeds.items()
    }
    result = function(**inputs) + np.float32(0) * inputs["x"].sum()  # so that a constant has a graph too
    with building_into(graph):
        graph.name_output(op.Identity(result.value), "result")
    return ort.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_traced_expression_gives_what_numpy_does(expression):
    function = eval(f"lambda x, y, labels: {expression}", {"algorithms": algorithms, **globals()})
    expected = np.asarray(function(**batch(7)), float)
    actual = traced(function, [batch(3), batch(5)], batch(7))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_every_traced_function_is_among_those_expressions():
    names = {function.__name__ for function in FUNCTIONS if not inspect.ismethoddescriptor(function)}
    tried = " ".join(EXPRESSIONS)
    assert [name for name in names if f".{name}(" not in tried and not name.startswith("_")] == []


VECTOR_EXPRESSIONS = [
    "(2 - v * w / 3).dot(w)",
    "(v @ w) / np.linalg.norm(w) + np.dot(v, v)",
    "np.tanh(v).sum() + np.sqrt(abs(w)).mean() + (v**2).max() + np.minimum(v, w).min()",
    "np.where(v > 0, v, w).sum() + np.clip(v, -0.1, 0.3).sum() + np.sign(w).sum()",
    "(np.ones_like(v) * 0 + v * 1 + np.zeros_like(w) - 0).sum() + np.ones_like(v).sum() + v.size",
    "(v > 2).any() * 1.0 + (w > -9).all() * 2.0",
]


@pytest.mark.parametrize("expression", VECTOR_EXPRESSIONS)
def test_a_vector_computes_as_one_flat_array(expression):
    function, given = eval(f"lambda v, w: {expression}"), batch(7)

    def on_vectors(x, y, labels):
        shapes = {"a": (2, 4), "b": (4,), "c": ()}
        return function(*(Vector(shapes, {"a": z[:2], "b": z[2], "c": z[3, 0]}) for z in (x, y)))

    expected = function(given["x"].ravel()[:13], given["y"].ravel()[:13])
    assert on_vectors(**given) == pytest.approx(expected, rel=1e-5)
    assert traced(on_vectors, [given], given) == pytest.approx(expected, rel=1e-5)
