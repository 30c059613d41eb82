"""Tensors that a formula gave are not trained, and learned ones are."""

import numpy as np
import onnx
import pytest

from fedort.preparation.weights.patterns import filter_kind
from tests.support.bundles import index_of, prepared, randn, roles, write_model

TAPS = np.arange(64)
PHASES = 2 * np.pi * np.arange(33)[:, None] * TAPS / 64
STFT = np.concatenate([np.cos(PHASES), -np.sin(PHASES)]) * np.hanning(65)[:-1]
CENTRES = np.geomspace(2, 60, 14)
DESIGNED = {
    "stft": STFT[:, None],
    "dft": np.cos(PHASES).T,
    "dct": np.cos(np.pi * (TAPS[:, None] + 0.5) * np.arange(13) / 64),
    "constant-q": np.array(
        [np.pad(np.hanning(n) * np.cos(50 * np.arange(n) / n), (256 - n) // 2) for n in range(60, 256, 16)]
    )[:, None, None],
    "low-pass": (np.sinc((TAPS - 31.5) / 2) * np.blackman(64))[None, None],
    "mel": np.array([np.interp(TAPS, CENTRES[at : at + 3], [0, 1, 0]) for at in range(12)]).T,
    "blur": np.broadcast_to(np.outer([1, 2, 1], [1, 2, 1]) / 16, (8, 1, 3, 3)),
}


@pytest.mark.parametrize("name", DESIGNED)
def test_a_designed_filter_is_recognized(name):
    assert filter_kind(DESIGNED[name].astype(np.float32))


@pytest.mark.parametrize("seed", range(20))
def test_a_learned_kernel_is_not(seed):
    random = np.random.default_rng(seed)
    kernel = random.standard_normal((random.integers(1, 70), random.integers(32, 300))).astype(np.float32)
    pruned, ramp = kernel * (random.random(kernel.shape) < 0.1), np.arange(kernel.size).reshape(kernel.shape)
    smooth = kernel.cumsum(axis=1)
    for learned in (kernel, pruned, np.abs(pruned), smooth, kernel.round(), np.ones_like(kernel), ramp):
        assert filter_kind(learned) is None and filter_kind(learned[:, None]) is None
    assert filter_kind(STFT + 0.01 * random.standard_normal(STFT.shape)) is None  # once it has been trained


def test_an_audio_front_end_stays_fixed_up_to_the_first_learned_layer(tmp_path):
    text = """(float[n, 1, 128] x) => (float[n, 3] y) {
        spectrum = Conv<strides = [64]>(x, "stft.weight", nothing) scaled = Mul(spectrum, gains)
        flat = Flatten(scaled) h = MatMul(flat, w) y = Mul(h, later)
    }"""
    weights = {"stft.weight": np.float32(STFT[:, None]), "nothing": np.zeros(66, np.float32)}
    path = write_model(
        tmp_path, text, weights | {"gains": randn(66, 1), "w": randn(132, 3), "later": randn(3)}
    )
    bundle = prepared(tmp_path, path)
    assert {name for name, role in roles(bundle).items() if role == "weight"} == {"w", "later"}
    assert all(tensor.guessed for tensor in index_of(bundle).tensors)
    assert roles(prepared(tmp_path, path, train=["*", "stft.weight"]))["stft.weight"] == "weight"


def test_a_normalizer_s_variance_and_literals_from_torchscript_stay_fixed(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        bounded = Clip(x, "60") variance = Div(spread, steps) deviation = Sqrt(variance)
        h = Div(bounded, deviation) a = MatMul(h, "fc.weight") b = Mul(a, "onnx::Mul_7") y = Div(b, "65")
    }"""
    numbers = {"60": -5, "spread": [1.5, 2.5, 3.5, 4.5], "steps": 1000, "onnx::Mul_7": 1.2345678, "65": 3}
    weights = {name: np.float32(value) for name, value in numbers.items()} | {"fc.weight": randn(4, 3)}
    model = onnx.load(path := write_model(tmp_path, text, weights))
    model.producer_name = "pytorch"
    onnx.save(model, path)
    trained = {name for name, role in roles(prepared(tmp_path, path)).items() if role == "weight"}
    assert trained == {"fc.weight", "onnx::Mul_7"}


def test_paddle_s_literals_are_told_from_its_learned_numbers(tmp_path):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        "linear_0.w_0" = Constant<value = float[2, 2] {0.1, 0.2, 0.3, 0.4}>()
        "Constant@0" = Constant<value = float[1] {3}>()
        "affine_0.w_1" = Constant<value = float[1] {0.7}>()
        a = MatMul(x, "linear_0.w_0") b = Add(a, "Constant@0") y = Mul(b, "affine_0.w_1")
    }"""
    found = roles(prepared(tmp_path, write_model(tmp_path, text, {})))
    assert found == {"linear_0.w_0": "weight", "Constant@0": "constant", "affine_0.w_1": "weight"}
