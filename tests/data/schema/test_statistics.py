import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedort import InputError
from fedort.data.schema import statistics
from fedort.data.schema.statistics import MIN_VALUES, measure, standardized
from fedort.data.sources import read
from tests.support.data import classifier, schema


def pooled(sites, signature, **keys):
    pending = schema(standardize=True, **keys)
    raw = [read(site).gather(pending, signature) for site in sites]
    return standardized(
        pending,
        signature,
        statistics.pooled({str(at): measure(data, pending, signature) for at, data in enumerate(raw)}),
    )


def unlabelled(*parts):
    return [(part, np.zeros(len(part))) for part in parts]


@settings(max_examples=30)
@given(st.lists(st.integers(MIN_VALUES, 40), min_size=1, max_size=5), st.sampled_from([0, -3, 1e9]))
def test_sites_add_up_to_the_pooled_mean_and_deviation(sizes, offset):
    random = np.random.default_rng(sizes)
    parts = [offset + random.normal(at, 0.1, (size, 3)) for at, size in enumerate(sizes)]
    result, everything = pooled(unlabelled(*parts), classifier(3)), np.concatenate(parts)
    np.testing.assert_allclose(result.mean, everything.mean(axis=0), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(result.std, everything.std(axis=0), rtol=1e-5)


@pytest.mark.parametrize(("shape", "axes"), [((3, 5, 6), (0, 2, 3)), ((5, 6, 3), (0, 1, 2))])
def test_pictures_are_measured_by_channel_after_scaling(shape, axes):
    x = np.random.default_rng(0).integers(0, 256, (9, *shape), np.uint8)
    result = pooled(unlabelled(x), classifier(*shape), scale=0.5)
    np.testing.assert_allclose([result.mean, result.std], [(x / 2).mean(axes), (x / 2).std(axes)])


def test_missing_values_are_not_counted_and_a_constant_is_left_unscaled():
    table = {"a": [1, 2, 3, 4, 5, None], "b": [0.1] * 6, "y": [0] * 6}
    result = pooled([table], classifier(2), features=["a", "b"], target="y", missing="mean")
    np.testing.assert_allclose([result.mean, result.std], [[3, 0.1], [2**0.5, 1]])


def test_a_site_with_few_rows_sends_nothing_of_them():
    few, pending = np.full((MIN_VALUES - 1, 1), 7.0), schema(standardize=True)
    moments = measure(read(unlabelled(few)[0]).gather(pending, classifier(1)), pending, classifier(1))
    assert not np.any([moments.counts, moments.sums, moments.squares])
    with pytest.raises(InputError, match="no client has 5 values of feature 0"):
        pooled(unlabelled(few, few), classifier(1))
