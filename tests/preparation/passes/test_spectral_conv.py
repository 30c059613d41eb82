import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedort
from fedort.preparation.passes.spectral_conv import _transforms
from tests.support.graphs import N, assert_close, coefficients, parse, prepare

POOL = "MaxPool<kernel_shape=[2, 2], strides=[2, 2]>"
SPECTRAL = "Conv done in the frequency domain"


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 10), st.integers(0, 10), st.integers(0, 1))
def test_one_axis_is_a_correlation(size, kernel, before, after, unused):
    random = np.random.default_rng(size)
    x, w, outputs = (
        random.normal(size=size),
        random.normal(size=kernel),
        size + before + after - kernel + 1 - unused,
    )
    if outputs > 0:
        axis = _transforms(size, kernel, before, outputs)
        expected = np.correlate(np.pad(x, (before, after)), w)[:outputs]
        np.testing.assert_allclose(axis.inverse @ ((axis.image @ x) * (axis.kernel @ w)), expected, atol=3e-6)


def windows_of(x, pads):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    return np.lib.stride_tricks.sliding_window_view(padded, (7, 5), axis=(2, 3))


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [3, 2, 3, 2], [4, 0, 1, 3]], ids=str)
@pytest.mark.parametrize("ending", ["y = Relu(c)", f"r = Relu(c)  y = {POOL}(r)"])
def test_gradients_match_numpy(pads, ending, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"shift": (24, 17, 14), "w": (32, 24, 7, 5), "b": (32,)}
    weights = {name: random.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    model = parse(
        f"s = Add(x, shift)  c = Conv<pads={pads}>(s, w, b)  {ending}", {"x": (N, 24, 17, 14)}, weights
    )
    bundle = prepare(model, tmp_path, train=tuple(weights))
    assert bundle.index.rewrites[SPECTRAL] == 1
    trainer, x = fedort.Trainer(bundle.folder), random.normal(size=(2, 24, 17, 14)).astype(np.float32)
    trainer.backward({"x": x})

    windows = windows_of(x + weights["shift"], pads)
    c = np.einsum("ncyxij,kcij->nkyx", windows, weights["w"], optimize=True) + weights["b"][:, None, None]
    stride = 2 if "Pool" in ending else 1
    rows, columns = c.shape[2] // stride, c.shape[3] // stride
    used = c[..., : stride * rows, : stride * columns].reshape(2, 32, rows, stride, columns, stride)
    wins = (used == used.max(axis=(3, 5), keepdims=True)) & (used > 0)
    outer = np.zeros_like(c)
    slopes = coefficients((2, 32, rows, columns))[:, :, :, None, :, None] * wins
    outer[..., : stride * rows, : stride * columns] = slopes.reshape(2, 32, stride * rows, -1)
    inner = np.zeros((24, 17 + pads[0] + pads[2], 14 + pads[1] + pads[3]))
    for i, j in np.ndindex(7, 5):
        inner[:, i : i + c.shape[2], j : j + c.shape[3]] += np.einsum(
            "nkyx,kc->cyx", outer, weights["w"][..., i, j]
        )

    assert_close(trainer.gradients["w"], np.einsum("nkyx,ncyxij->kcij", outer, windows, optimize=True))
    assert_close(trainer.gradients["b"], outer.sum(axis=(0, 2, 3)))
    assert_close(trainer.gradients["shift"], inner[:, pads[0] : pads[0] + 17, pads[1] : pads[1] + 14])


@pytest.mark.parametrize(("channels", "kernel", "size"), [(64, 3, 14), (4, 5, 14), (32, 5, "L")])
def test_it_is_left_out_where_it_would_not_pay(channels, kernel, size, tmp_path):
    weights = {
        "w": np.random.default_rng(0).normal(0, 0.05, (channels, channels, kernel, kernel)).astype(np.float32)
    }
    model = parse("y = Conv<pads=[2, 2, 2, 2]>(x, w)", {"x": (N, channels, size, 14)}, weights)
    assert SPECTRAL not in prepare(model, tmp_path, train=("w",)).index.rewrites
