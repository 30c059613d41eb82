"""Convolutions and pooling, against their definitions in float64."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support.bundles import randn

PLAIN = {"strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}


def pair(low, high, count=2):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


GEOMETRIES = st.fixed_dictionaries({"strides": pair(1, 4), "dilations": pair(1, 3), "pads": pair(0, 4, 4)})


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0))


def sliding(x, size, strides, dilations, pads, fill=0.0):
    """The padded images, the index that takes the padding off, and the index of what each tap sees."""
    padded = np.pad(x.astype(float), [(0, 0), pads[::2], pads[1::2], (0, 0)], constant_values=fill)
    tall, wide = (n - (k - 1) * d for n, k, d in zip(padded.shape[1:3], size, dilations, strict=True))
    assume(min(tall, wide) > 0)
    corners = {(i, j): (i * dilations[0], j * dilations[1]) for i, j in np.ndindex(*size)}
    taps = {
        tap: np.s_[:, i : i + tall : strides[0], j : j + wide : strides[1]] for tap, (i, j) in corners.items()
    }
    return padded, np.s_[:, pads[0] : pads[0] + x.shape[1], pads[1] : pads[1] + x.shape[2]], taps


def check_conv(kernel, batch, image, inputs, outputs, size, geometry):
    """No `outputs` means a depthwise one."""
    x, w = randn(batch, *image, inputs), randn(*((outputs, inputs) if outputs else (inputs, 1)), *size)
    padded, inside, taps = sliding(x, size, **geometry)
    matrices = {(i, j): w[..., i, j] if outputs else np.diag(w[:, 0, i, j]) for i, j in taps}
    y = sum(padded[taps[tap]] @ matrix.T for tap, matrix in matrices.items())
    g, bias = randn(*y.shape, seed=1), randn(len(w))
    of_x, of_w = np.zeros_like(padded), np.zeros(w.shape)
    for (i, j), matrix in matrices.items():
        of_x[taps[i, j]] += g @ matrix.astype(float)
        whole = np.tensordot(g, padded[taps[i, j]], [(0, 1, 2), (0, 1, 2)])
        of_w[..., i, j] = whole if outputs else np.diag(whole)[:, None]

    geometry = geometry | {"group": 1 if outputs else inputs}
    assert_near(kernel("Conv", x, w, **geometry), y)
    assert_near(kernel("Conv", x, w, bias, relu=1, **geometry) + 1, np.maximum(y + bias, 0) + 1)
    assert_near(kernel("ConvInputGradient", g, x, w, **geometry), of_x[inside])
    assert_near(kernel("ConvWeightGradient", g, x, w, **geometry), of_w)


@given(
    st.integers(0, 4),
    pair(1, 14),
    st.integers(1, 40),
    st.integers(0, 70) | st.just(0),
    pair(1, 4),
    GEOMETRIES,
)
@settings(max_examples=60)
@example(3, [50, 61], 3, 20, [7, 7], PLAIN | {"strides": [2, 2]})  # strips that end inside an image
@example(3, [40, 33], 50, 0, [3, 3], PLAIN)
@example(2, [9, 9], 130, 140, [3, 3], PLAIN | {"strides": [2, 2]})  # several blocks and slabs
def test_a_convolution(kernel, batch, image, inputs, outputs, size, geometry):
    check_conv(kernel, batch, image, inputs, outputs, size, geometry)


@given(st.integers(6, 12), pair(9, 21), st.integers(16, 80), st.integers(16, 80), pair(0, 3, 4))
@settings(max_examples=8)
@example(9, [32, 30], 16, 17, [1, 1, 1, 1])  # several parts
@example(28, [7, 8], 256, 70, [1, 1, 1, 1])  # more weights than the cache holds
def test_a_convolution_that_is_large_enough_for_winograd(kernel, batch, image, inputs, outputs, pads):
    check_conv(kernel, batch, image, inputs, outputs, [3, 3], PLAIN | {"pads": pads})


@given(pair(1, 12), st.integers(1, 40), pair(1, 4), GEOMETRIES)
@settings(max_examples=40)
def test_max_pooling_sends_the_gradient_to_the_first_of_the_largest(kernel, image, channels, size, geometry):
    x = randn(3, *image, channels).round()
    padded, inside, taps = sliding(x, size, **geometry, fill=-np.inf)
    seen = np.stack([padded[tap] for tap in taps.values()])
    g, of_x = randn(*seen.shape[1:]), np.zeros_like(padded)
    for at, tap in enumerate(taps.values()):
        of_x[tap] += g * (seen.argmax(0) == at)
    np.testing.assert_array_equal(kernel("MaxPool", x, kernel_shape=size, **geometry), seen.max(0))
    assert_near(kernel("MaxPoolGradient", g, x, kernel_shape=size, **geometry), of_x[inside])


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(2, 5, 5, 3), (4, 2, 3, 3)], {}, "channels do not fit"),
        ([(2, 5, 5, 4), (8, 1, 3, 3)], {"group": 4}, "channels do not fit"),
        ([(2, 5, 5), (4, 5, 3, 3)], {}, "not a batch of images"),
        ([(2, 2, 5, 3), (4, 3, 3, 3)], {}, "smaller than the kernel"),
        ([(2, 5, 5, 3), (4, 3, 3, 3), (5,)], {}, "does not fit the others"),
        ([(2, 5, 5, 3), (4, 3, 3, 3)], {"strides": [0, 1]}, "out of range"),
        ([(2, 5, 5, 3), (4, 3, 3, 3)], {"pads": [0, -1, 0, 0]}, "out of range"),
        ([(2, 5, 5, 3), (4, 3, 3, 3)], {"pads": [2**62] * 4}, "out of range"),
    ],
)
def test_a_convolution_that_makes_no_sense_is_an_error(kernel, shapes, attributes, message):
    with pytest.raises(Exception, match=message):
        kernel("Conv", *(randn(*shape) for shape in shapes), **attributes)
