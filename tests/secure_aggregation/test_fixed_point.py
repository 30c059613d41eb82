import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedort.codecs.packing import Packing
from fedort.config.settings import UNCOMPRESSED, LocalSettings
from fedort.rounds.messages import Masking, Task, Update
from fedort.secure_aggregation.ciphers import add_words
from fedort.secure_aggregation.fixed_point import FixedPoint, OutOfRange

TASK = Task("train", 1, 0, LocalSettings(), masking=Masking(16, 1 / 3, 0.05))
FIXED = FixedPoint(TASK, Packing(UNCOMPRESSED, {"delta": 4, "control": 3}, changes=3))


def update_of(delta, weight, loss=1.0):
    vectors = {"delta": np.float32(delta), "control": -np.float32(delta[:3])}
    return Update(("a",), {"weight": weight, "loss": loss * weight}, vectors, weight)


@given(st.lists(st.integers(1, 10**7), min_size=2, max_size=40), st.floats(-16, 16, width=32))
def test_a_sum_at_the_ends_of_the_range_does_not_wrap(weights, value):
    delta, total = [16, -16, value, 1e9], np.zeros(FIXED.nbytes, np.uint8)
    step = FIXED.step(len(weights), sum(weights))
    for weight in weights:
        add_words(total, FIXED.encode(update_of(delta, weight, loss=2.5), step), FIXED.narrow)
    vectors, scalars = FIXED.decode(total, step)

    error = len(weights) * 16 / 2**32 * 1.001  # as the manual states it
    np.testing.assert_allclose(vectors["delta"] * step / sum(weights), delta, rtol=1e-14, atol=error)
    np.testing.assert_allclose(vectors["control"] * step / sum(weights), [-16, 16, -value], 0, error)
    assert scalars["loss"] / sum(weights) == pytest.approx(2.5, abs=error)


@pytest.mark.parametrize(
    ("delta", "loss"),
    [([0, -16.001, 0, 0], 1), ([0, 0, 0, 2e10], 1), ([0] * 4, 2e10), ([np.nan, 0, 0, 0], 1)],
)
def test_a_value_past_the_range_is_an_error(delta, loss):
    with pytest.raises(OutOfRange, match=r"privacy\.range is 16"):
        FIXED.encode(update_of(delta, 3, loss), FIXED.step(2, 6))
