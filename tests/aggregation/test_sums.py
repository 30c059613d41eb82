import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedort.aggregation.sums import Sum
from fedort.rounds.messages import Update


def total(updates, buffers=None):
    reducer = Sum(buffers)
    for update in updates:
        reducer.add(update)
    return reducer.result()


@given(
    scales=st.lists(st.sampled_from([1, 3, 1000]), min_size=2, max_size=6),
    size=st.sampled_from([1, 7, 2**14, 2**15 + 3]),
    cut=st.integers(1, 5),
)
def test_a_sum_of_partial_sums_is_the_weighted_sum(scales, size, cut):
    # Whole numbers that float32 holds, and whose sums only float64 holds exactly.
    values = np.random.default_rng(size).integers(-(2**24), 2**24, (len(scales), size))
    vectors = values.astype(np.float32)
    updates = [
        Update((str(at),), {"examples": scale, "loss": -1}, {"delta": vectors[at]}, scale)
        for at, scale in enumerate(scales)
    ]
    dirty = {"delta": np.full(size, np.nan)}
    first = total(updates[:cut], dirty)
    for result in total(updates), total([first, total(updates[cut:])]):
        np.testing.assert_array_equal(result.scale * result.vectors["delta"], np.array(scales) @ values)
        assert result.scalars == {"examples": sum(scales), "loss": -len(scales)}
        assert result.clients == tuple(map(str, range(len(scales))))
    np.testing.assert_array_equal(first.scale * dirty["delta"], np.array(scales[:cut]) @ values[:cut])
    np.testing.assert_array_equal(vectors, values)


def test_threads_change_no_bit_of_a_long_sum(monkeypatch):
    vectors, totals = np.random.default_rng(0).standard_normal((3, 1001), np.float32), []
    monkeypatch.setattr("fedort.core.slices.cores", lambda: 3)
    for least in 10**6, 100:
        monkeypatch.setattr("fedort.core.slices._LEAST", least)
        total = Sum()
        for vector, scale in zip(vectors, (1, 1, 0.3), strict=True):
            total.add(Update(("a",), {}, {"delta": vector}, scale))
        totals.append(total.result().vectors["delta"])
    np.testing.assert_array_equal(*totals)
    np.testing.assert_allclose(totals[0], [1, 1, 0.3] @ vectors.astype(float), rtol=0, atol=1e-12)
