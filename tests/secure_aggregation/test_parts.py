import itertools
import math

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import hypergeom

from fedort.secure_aggregation import ciphers, shamir
from fedort.secure_aggregation.graph import NeighbourGraph, design


def test_the_field_is_prime():
    assert sympy.isprime(shamir.PRIME)


@given(
    st.binary(min_size=32, max_size=32),
    st.sets(st.integers(0, 10**6), min_size=5, max_size=5),
    st.integers(2, 5),
)
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, holders, threshold):
    shares = shamir.split(secret, holders, threshold)
    for count in threshold - 1, threshold:
        for some in itertools.combinations(holders, count):
            assert (shamir.combine({h: shares[h] for h in some}) == secret) == (count == threshold)


def test_a_mask_is_the_chacha20_stream():
    content = np.zeros(16, np.uint8)
    ciphers.apply_masks(content, 2, [(bytes(32), True)])
    assert content.tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1, vector 1


@pytest.mark.parametrize(
    ("size", "dropout", "colluding"),
    [(100, 1 / 3, 0.05), (1000, 1 / 3, 0.05), (10**4, 0.1, 0.3), (10**4, 0.6, 0.3)],
)
def test_a_sparse_graph_meets_the_stated_chances(size, dropout, colluding):
    graph, dropped, corrupt = design(size, dropout, colluding), int(size * dropout), int(size * colluding)
    degree, threshold = graph.degree, graph.threshold
    assert degree < 0.6 * size and graph.least == size - dropped

    def too_few_survive(count):
        return size * hypergeom.cdf(count - 1, size - 1, size - 1 - dropped, degree)

    exposed = hypergeom.sf(threshold - 1, size - 1, corrupt, degree)
    cut = math.prod((dropped + corrupt - n) / (size - n) for n in range(degree // 2))
    assert size * (exposed + cut) <= 2**-40
    assert too_few_survive(threshold) <= 2**-30 < too_few_survive(threshold + 1)


@pytest.mark.parametrize(("size", "threshold"), [(2, 2), (3, 2), (10, 7), (64, 43)])
def test_a_small_cohort_has_the_complete_graph(size, threshold):
    graph = design(size, 1 / 3, 0.05)
    assert graph == NeighbourGraph(size, size - 1, threshold, threshold)
    assert all(graph.holders(seat) == set(range(size)) for seat in range(size))


@given(st.sets(st.integers(0, 19), min_size=1), st.sampled_from([2, 4, 8, 19]))
def test_connectedness_agrees_with_a_search(seats, degree):
    graph, reached = NeighbourGraph(20, degree, 1, 1), {min(seats)}
    for _ in seats:
        reached |= {peer for seat in reached for peer in graph.neighbours(seat) & seats}
    assert graph.connects(seats) == (reached == seats)
