"""Inputs that are pinned, and shapes given by name."""

import numpy as np
import onnx
import pytest

import fedort
from tests.support.bundles import exported, index_of, prepared, randn, reference_output, roles, write_model

# As a voice detector is published: one network for each sample rate, and a state whose batch is second.
STREAMING = """(float[n, 4] x, float[2, n, 3] state, int64 sr) => (float[n, 3] y) {
    wide = Equal(sr, rate)
    y = If(wide) <
        then_branch = a () => (float[n, 3] t) <float[4, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3.5}> {
            p = MatMul(x, w) s = ReduceSum<keepdims = 0>(state, first) t = Add(p, s)
        },
        else_branch = b () => (float[n, 3] e) <float[4, 3] w = {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8.5}> {
            e = MatMul(x, w)
        }
    >
}"""
STREAMING_CONSTANTS = {"rate": np.int64(16000), "first": np.array([0])}
DECODER = """(float[n, new, 4] x, float[n, total] mask, float[n, past, 4] "past.0.key") => (float[n, 3] y) {
    keys = Concat<axis = 1>("past.0.key", x) column = Unsqueeze(mask, last) kept = Mul(keys, column)
    pooled = ReduceMean<axes = [1], keepdims = 0>(kept) y = MatMul(pooled, w)
}"""
DECODER_WEIGHTS = {"last": np.array([-1]), "w": randn(4, 3)}


@pytest.mark.parametrize(("sr", "state"), [(16000, 0.25), (16000, [1, 2, 3]), (8000, 0)])
def test_pinned_inputs_decide_the_branch_that_trains_and_stay_inputs_of_the_export(sr, state, tmp_path):
    path = write_model(tmp_path, STREAMING, STREAMING_CONSTANTS)
    bundle = prepared(tmp_path, path, loss="mse", inputs={"sr": sr, "state": state})
    assert [field.name for field in index_of(bundle).signature] == ["x", "target"]
    assert sorted(roles(bundle).values()) == ["unused", "weight"]

    x, target, trainer = randn(5, 4), randn(5, 3), fedort.Trainer(bundle, lr=0.01)
    pins = {"sr": np.array(sr), "state": np.broadcast_to(np.float32(state), (2, 5, 3))}
    error = reference_output(path, x=x, **pins) - target
    assert trainer.step((x, target)) == pytest.approx(np.mean(error**2), rel=1e-5)
    after = reference_output(export := exported(trainer, tmp_path), x=x, **pins)
    np.testing.assert_allclose(after, error + target - 0.01 * x @ x.T @ error * 2 / error.size, atol=1e-4)

    predictor, other = fedort.Predictor(export), randn(2, 5, 3)
    np.testing.assert_allclose(predictor(x), after, atol=1e-4)
    expected = reference_output(export, x=x, sr=np.array(16000), state=other)
    np.testing.assert_allclose(predictor(x, sr=16000, state=other), expected, atol=1e-4)


def test_the_refusal_names_every_input_to_pin(tmp_path):
    with pytest.raises(fedort.InputError, match=r'model.inputs = \{ "state" = 0, "sr" = 16000 \}'):
        prepared(tmp_path, write_model(tmp_path, STREAMING, STREAMING_CONSTANTS), loss="mse")


def test_an_export_that_is_prepared_again_forgets_its_pins(tmp_path):
    text = "(float[n, 4] x, float[n, 1] gain) => (float[n, 3] y) { a = MatMul(x, w) y = Mul(a, gain) }"
    first = prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3)}), inputs={"gain": 2})
    second = prepared(tmp_path, export := exported(fedort.Trainer(first), tmp_path))
    assert fedort.Predictor(export).input_names == ["x"]
    assert fedort.Predictor(exported(fedort.Trainer(second), tmp_path)).input_names == ["x", "gain"]


@pytest.mark.parametrize(
    "settings", [{}, {"inputs": {"past*": []}}, {"inputs": {"past": {"0": {"key": []}}}}], ids=str
)
def test_a_cache_can_be_left_empty(settings, tmp_path):
    path = write_model(tmp_path, DECODER, DECODER_WEIGHTS)
    bundle = prepared(tmp_path, path, loss="mse", **settings)
    assert any("pinned to an empty cache" in note for note in index_of(bundle).guesses) == (not settings)
    data = {"x": randn(3, 5, 4), "mask": randn(3, 5), "past.0.key": np.zeros((3, 0, 4), np.float32)}
    loss = fedort.Trainer(bundle).step(data | {"target": np.zeros((3, 3))})
    assert loss == pytest.approx(np.mean(reference_output(path, **data) ** 2), rel=1e-5)


def test_each_input_can_be_given_its_shape(tmp_path):
    shapes = {"x": [2, 4], "mask": [7], "past.*": [5, 4]}
    bundle = prepared(tmp_path, write_model(tmp_path, DECODER, DECODER_WEIGHTS), input_shape=shapes)
    assert [field.shape for field in index_of(bundle).signature] == [(2, 4), (7,), (5, 4), ()]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"rs": 1}, "rs matches no input; did you mean|rs matches no input; the choices"),
        ({"sr": 0.5}, "sr holds int64 values"),
        ({"sr": 1e30}, "sr holds int64 values"),
        ({"sr": "16000"}, "model.inputs.*expected"),
        ({"sr": [1, 2]}, r"sr has shape \(\), which values of shape \(2\) do not fill"),
        ({"state": [1, 2]}, "state has shape .* do not fill"),
        ({"state": []}, "state has shape .* do not fill"),
        ({"state": [[1], [1, 2]]}, "equally long"),
        ({"state": ["a"]}, "must be a number"),
        ({"*": 0}, "no input to feed data to"),
    ],
    ids=str,
)
def test_a_pin_that_does_not_fit_is_refused(inputs, message, tmp_path):
    path = write_model(tmp_path, STREAMING, STREAMING_CONSTANTS)
    with pytest.raises(fedort.InputError, match=message):
        prepared(tmp_path, path, loss="mse", inputs={"sr": 8000, "state": 0} | inputs)


def test_weights_in_a_branch_that_the_data_decides_train(tmp_path):
    text = STREAMING.replace(", int64 sr", "").replace("float[2, n, 3] state", "float[n, 3] state")
    text = text.replace(
        "wide = Equal(sr, rate)", "most = ReduceMax<keepdims = 0>(x) wide = Greater(most, rate)"
    )
    path = write_model(tmp_path, text, STREAMING_CONSTANTS | {"rate": np.float32(0)})
    trainer = fedort.Trainer(prepared(tmp_path, path, loss="mse"))
    trainer.backward({"x": -np.ones((2, 4)), "state": np.ones((2, 3)), "target": np.zeros((2, 3))})
    assert sorted(bool(gradient.any()) for gradient in trainer.gradients.values()) == [False, True]
    onnx.checker.check_model(exported(trainer, tmp_path))
