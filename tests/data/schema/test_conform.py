import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedort import InputError
from fedort.core.signature import Field
from fedort.data.schema.conform import conform, conform_array

IMAGE = Field("image", "float32", (3, 2, 4))
LABEL = Field("target", "int64", (), target=True, low=0, high=4)
X, Y = np.arange(6 * 24).reshape(6, 3, 2, 4) % 100, np.arange(6) % 5
DTYPES = st.sampled_from(
    [order + kind for order in "<>" for kind in ("f2", "f4", "f8", "u1", "i2", "i4", "u8")]
)


@given(
    DTYPES, DTYPES, st.sampled_from("CF"), st.booleans(), st.sampled_from([("x", "y"), ("image", "target")])
)
def test_harmless_differences_are_converted(x_type, y_type, order, column, names):
    x, y = X.astype(x_type, order), Y.astype(y_type)
    given_arrays = (x[:, None], y[:, None]) if column else (x, y)
    data = conform(dict(zip(names, given_arrays, strict=True)), (IMAGE, LABEL), "a.npz")
    for array, expected in zip(data.arrays.values(), (X.astype(np.float32), Y), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.flags.c_contiguous
    assert data.digest() == conform({"x": X, "y": Y}, (IMAGE, LABEL), "b.npz").digest()


@given(st.lists(st.integers(-2, 6) | st.sampled_from([0.5, np.nan, np.inf, -100, 2.0**63]), min_size=1))
def test_labels_pass_only_if_each_is_a_class_or_ignored(labels):
    field = Field("target", "int64", (), target=True, low=0, high=4, ignored=-100)
    wrong = [row for row, label in enumerate(labels) if label not in (0, 1, 2, 3, 4, -100)]
    if not wrong:
        assert conform_array(labels, field, "y").tolist() == labels
        return
    with pytest.raises(InputError) as caught:
        conform_array(labels, field, "y")
    assert int(re.search(r"in row (\d+)", str(caught.value))[1]) in wrong


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array named target or y; it has x"),
        ({"x": X, "y": Y[:5]}, "same number of examples, but x has 6, y has 5"),
        ({"x": X, "y": np.eye(5)[Y] / 2}, "not one-hot rows"),
        ({"x": X.transpose(0, 2, 3, 1), "y": Y}, "move the channels"),
        ({"x": X.reshape(6, 24), "y": Y}, "array x has shape (6, 24), and the model needs (6, 3, 2, 4)"),
        ({"x": X * 1e300, "y": Y}, "in row 0: that does not fit in float32"),
        ({"x": X * 1j, "y": Y}, "array x holds complex128 values"),
        ({"x": X, "y": Y.astype(str)}, "the model needs real numbers"),
        ({"x": X, "y": 3}, "array y has no examples"),
        ({"x": [[1], [1, 2]], "y": Y}, "array x is ragged"),
    ],
)
def test_the_rest_is_refused_with_its_cause(arrays, message):
    with pytest.raises(InputError, match=f"^a.npz: .*{re.escape(message)}"):
        conform(arrays, (IMAGE, LABEL), "a.npz")


def test_target_stands_for_a_sole_target_of_another_name():
    labels = Field("labels", "int64", (), target=True)
    assert conform({"x": X, "target": Y}, (IMAGE, labels), "a.npz").arrays["labels"].tolist() == Y.tolist()
    with pytest.raises(InputError, match="no array named labels;"):
        conform({"x": X, "target": Y}, (IMAGE, LABEL, labels), "a.npz")


def test_x_does_not_stand_for_one_of_two_inputs():
    with pytest.raises(InputError, match="no array named image;"):
        conform({"x": X, "mask": Y, "y": Y}, (IMAGE, Field("mask", "bool", ()), LABEL), "a.npz")
