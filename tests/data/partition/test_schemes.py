import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fedort import InputError
from fedort.config.settings import Partition
from fedort.data.partition.schemes import partition

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 600))


def counts(clients=10, seed=0, **keys):
    return np.array(
        [
            np.bincount(LABELS[rows], minlength=10)
            for rows in partition(Partition(**keys), LABELS, clients, seed)
        ]
    )


@given(
    st.one_of(
        st.just(Partition()),
        st.builds(
            Partition,
            kind=st.just("dirichlet"),
            alpha=st.sampled_from([1e-4, 0.5, 99.0]),
            balance=st.booleans(),
            top_up=st.just(True),
            min_size=st.integers(1, 3),
        ),
        st.builds(Partition, kind=st.sampled_from(["shards", "labels"]), per_client=st.integers(1, 3)),
        st.builds(
            Partition,
            kind=st.just("quantity"),
            alpha=st.sampled_from([1e-4, 1.0]),
            min_size=st.integers(1, 3),
        ),
    ),
    st.lists(st.sampled_from([0, 1, 5, 6]), min_size=12, max_size=60),
    st.integers(1, 6),
    st.integers(0, 9),
)
def test_each_example_goes_to_one_client_and_each_client_gets_some(settings, labels, clients, seed):
    try:
        parts = partition(settings, np.array(labels), clients, seed)
    except InputError:
        assume(False)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert len(parts) == clients and min(map(len, parts)) >= (settings.min_size or 1)
    assert all(map(np.array_equal, parts, partition(settings, np.array(labels), clients, seed)))


@pytest.mark.parametrize("alpha", [0.5, 5])
def test_dirichlet_shares_of_a_class_have_the_distribution_s_variance(alpha):
    shares = np.array([counts(seed=seed, kind="dirichlet", alpha=alpha) for seed in range(40)]) / 600
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.1)


def test_balancing_gives_no_more_to_a_client_that_has_its_share():
    def overfed(balance):
        table = counts(kind="dirichlet", balance=balance, min_size=10)
        return ((table.cumsum(axis=1) - table >= 600) & (table > 0)).any()

    assert overfed(False) and not overfed(True)


def test_redraws_reach_a_minimum_or_give_up():
    assert (
        counts(kind="dirichlet").sum(axis=1).min()
        < 350
        <= counts(kind="dirichlet", min_size=350).sum(axis=1).min()
    )
    with pytest.raises(InputError, match="top_up = true"):
        counts(100, kind="dirichlet", alpha=0.001)
    assert counts(100, kind="dirichlet", alpha=0.001, top_up=True, min_size=5).sum(axis=1).min() == 5


def test_shards_are_equal_and_hold_few_labels():
    table = counts(20, kind="shards")
    assert set(table.sum(axis=1)) == {300} and (table > 0).sum(axis=1).max() == 2


def test_each_client_has_exactly_its_number_of_labels():
    table = counts(20, kind="labels", per_client=3)
    assert set((table > 0).sum(axis=1)) == {3} and set(table.ravel()) == {0, 100}
    with pytest.raises(InputError, match="cannot share 10 classes"):
        counts(3, kind="labels", per_client=3)


def test_quantity_skews_sizes_and_not_labels():
    table = counts(kind="quantity", min_size=200)
    sizes = table.sum(axis=1, keepdims=True)
    assert sizes.max() > 4 * sizes.min() and abs(table / sizes - 0.1).max() < 0.08
