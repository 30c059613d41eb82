"""Recognize tensors that were computed from a formula, which training or a random start would never give."""

import numpy as np

from fedort.core.arrays import Array

_MASKING = 1e4  # no weight is this large, and values that mask attention are
_SHORTEST_FILTER = 32  # taps; the spectrum of a shorter one tells too little
_STOP_BAND = 1e-3  # of a filter's peak gain


def is_uniform(array: Array) -> bool:
    return bool(array.min() == array.max())


def is_mask(array: Array) -> bool:
    zeros_and_ones = not is_uniform(array) and np.isin(array, (0, 1)).all()
    return bool(zeros_and_ones or np.abs(array).max() >= _MASKING)


def is_position_table(array: Array) -> bool:
    """Whether this is a table of sinusoidal position encodings.

    Position 0 gives sin 0 and cos 0 exactly, which no trained or random table would.
    """
    table = array.squeeze()
    if table.ndim != 2 or is_uniform(table) or not 0.8 < np.abs(table).max() <= 1:
        return False
    # A zero row is also what padding leaves, but only sines have sin 2θ = 2 sin θ cos θ beneath it.
    first, rest = table[0], table[1:3]
    doubles = len(rest) == 2 and np.allclose(rest[1] ** 2, 4 * rest[0] ** 2 * (1 - rest[0] ** 2), atol=1e-3)
    return bool(np.isin(first, (0, 1)).all() and (first.any() or doubles))


def filter_kind(kernel: Array) -> str | None:
    """What signal processing a Conv's or a product's kernel does, if it was designed and not learned."""
    if is_uniform(kernel):
        return None
    if kernel.ndim > 2 and len(kernel) > 1 and kernel[0].size > 2 and (kernel == kernel[0]).all():
        return "the same filter for every channel"
    matrix = np.atleast_2d(kernel.squeeze())
    for filters in (matrix, matrix.T) if matrix.ndim == 2 else ():
        filters = filters[filters.any(axis=1)]
        if filters.shape[1] >= _SHORTEST_FILTER and _is_triangular(filters):
            return "a mel filter bank"
        if filters.shape[1] >= _SHORTEST_FILTER and _is_band_limited(filters):
            return "a Fourier basis or a filter bank"
    return None


def _is_band_limited(filters: Array) -> bool:
    """Whether these are designed frequency filters.

    Each filter all but stops a quarter of the frequencies. Learned ones are noisy at every frequency.
    """
    some = filters[:: max(1, len(filters) // 16)]
    gains = np.abs(np.fft.rfft(some * np.blackman(some.shape[1])))
    if np.mean(np.quantile(gains, 0.25, axis=1) < _STOP_BAND * gains.max(axis=1)) < 0.9:
        return False
    if len(some) > 1:
        return len(set(gains.argmax(axis=1))) > max(1, len(some) // 4)
    return bool(np.allclose(some, some[:, ::-1], atol=0.1 * np.abs(some).max()))  # a low-pass filter


def _is_triangular(filters: Array) -> bool:
    """Whether these are mel filters.

    Each filter is positive over one run of frequencies, and the runs move upwards.
    """
    inside = filters > 0
    if len(filters) < 4 or filters.min() < 0 or inside.mean() > 0.25 or (inside.sum(axis=1) == 1).all():
        return False
    starts, ends = inside.argmax(axis=1), inside.shape[1] - inside[:, ::-1].argmax(axis=1)
    return bool((inside.sum(axis=1) == ends - starts).all() and (np.diff(starts) >= 0).all())
