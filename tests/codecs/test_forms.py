import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedort.codecs.packing import Packing, as_bytes
from fedort.config.settings import Compression

KINDS = [Compression(kind=kind) for kind in ("none", "fp16", "int8")] + [
    Compression(kind="top-k", fraction=fraction) for fraction in (0.001, 0.3, 1.0)
]
vectors = arrays(np.float32, st.integers(1, 3000), elements=st.floats(-(2.0**100), 2.0**100, width=32))


def round_trip(compression, vector, seed=0):
    packing = Packing(compression, {"delta": len(vector)}, len(vector))
    return packing.unpack(as_bytes(packing.encode("delta", vector, seed)))["delta"]


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(0, 0.01, size).astype(np.float32)


@given(vectors, st.sampled_from(KINDS), st.integers(0, 5))
def test_the_bytes_have_the_announced_size_and_keep_the_statistics(vector, compression, statistics):
    changes = max(0, len(vector) - statistics)
    packing = Packing(compression, {"delta": len(vector)}, changes)
    parts = packing.encode("delta", vector, 1)
    content = as_bytes(parts)
    decoded = packing.unpack(content)["delta"]

    assert len(content) == packing.nbytes
    np.testing.assert_array_equal(decoded, packing.decode("delta", parts))
    np.testing.assert_array_equal(decoded[changes:], vector[changes:])
    assert np.abs(decoded[:changes]).max(initial=0) <= packing.largest_change(content) * (1 + 1e-6) < np.inf


@given(st.sampled_from(KINDS), st.integers(1, 700), st.integers(0, 2**32))
def test_any_bytes_that_pass_the_check_decode_within_its_bound(compression, size, seed):
    packing, random = Packing(compression, {"delta": size}, size), np.random.default_rng(seed)
    content = bytearray(as_bytes(packing.encode("delta", normal(size))))
    content[-1 - random.integers(min(len(content), 1 + seed % 99))] = random.integers(256)
    if (bound := packing.largest_change(content)) < 1e38:
        assert np.abs(packing.unpack(content)["delta"]).max() <= bound * (1 + 1e-6)


def test_fp16_is_ieee_rounding_and_neither_overflows_nor_underflows():
    vector = normal(5000)
    vector = vector[np.abs(vector) > 1e-4]
    expected = vector.astype(np.float16).astype(np.float32)
    for factor in np.float32([1, 2.0**40, 2.0**-40]):
        np.testing.assert_array_equal(round_trip(KINDS[1], vector * factor), expected * factor)


def test_int8_is_unbiased_and_within_one_step():
    vector = normal(1500)
    vector[1024:] *= 1e-3  # a block of its own, with a finer step
    steps = np.repeat([np.abs(vector[:1024]).max(), np.abs(vector[1024:]).max()], [1024, 476]) / 127
    errors = np.array([round_trip(KINDS[2], vector, seed) - vector for seed in range(400)]) / steps
    assert 0.9 < np.abs(errors).max() <= 1.0001
    assert np.abs(errors.mean(axis=0)).max() < 5 * 0.5 / np.sqrt(400)


@pytest.mark.parametrize("size", [1, 255, 256, 257, 70_000])
def test_top_k_keeps_the_largest_and_breaks_ties_by_place(size):
    vector = np.random.default_rng(size).integers(-50, 50, size).astype(np.float32)
    expected, kept = (
        np.zeros_like(vector),
        np.argsort(-np.abs(vector), kind="stable")[: max(1, round(0.3 * size))],
    )
    expected[kept] = vector[kept]
    np.testing.assert_array_equal(round_trip(KINDS[4], vector), expected)


def test_sizes():
    def ratio(**settings):
        return 4e6 / Packing(Compression(**settings), {"delta": 10**6}, 10**6).nbytes

    assert [round(ratio(kind=kind), 1) for kind in ("none", "fp16", "int8", "top-k")] == [1, 2, 4, 126]
