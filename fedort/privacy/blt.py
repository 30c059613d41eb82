"""Correlated noise from a buffered linear Toeplitz matrix C (Dvijotham et al. 2024; McMahan et al. 2024).

C is lower-triangular, with c₀ = 1 and cᵢ = Σⱼ ωⱼθⱼ^(i−1). The rounds' sums X are released as X + C⁻¹Z, which
follows from the one Gaussian mechanism CX + Z. Later rounds take back some of the earlier rounds' noise.
"""

import numpy as np

from fedort.config.settings import Blt
from fedort.core.arrays import Array
from fedort.privacy.accounting import short
from fedort.rounds.messages import Limits

MAX_ROUNDS = 100_000
_MOST_BUFFERS = 4
_WORTH_A_BUFFER = 0.99  # of the error without it, since each is as large as the model


def correlate(blt: Blt, fresh: Array, buffers: Array | None) -> tuple[Array, Array]:
    """A round's noise, from its independent draw, and the next buffers."""
    buffers = np.zeros((len(blt.decays), len(fresh))) if buffers is None else buffers
    noise = fresh - sum(scale * buffer for scale, buffer in zip(blt.scales, buffers, strict=True))
    return noise, decayed(blt, buffers) + noise


def decayed(blt: Blt, buffers: Array) -> Array:
    """The buffers after a round that releases nothing. That leaves its row out of CX + Z."""
    return np.asarray(np.array(blt.decays)[:, None] * buffers)


def sensitivity(blt: Blt | None, limits: Limits, rounds: int) -> float:
    """The most by which one client can change CX, in clips. None stands for independent noise.

    The cᵢ never rise, so the worst is to take part as early and as often as the limits allow.
    """
    if blt is None:
        return float(limits.within(rounds) ** 0.5)
    return _sensitivity(np.array(blt.decays), np.array(blt.scales), limits, rounds)


def running_error(blt: Blt | None, rounds: int) -> float:
    """The root mean square, over all rounds, of the noise in the sum so far. Its unit is Z's deviation."""
    decays, scales = (blt.decays, blt.scales) if blt else ((0.0,), (0.0,))
    return _running_error(np.array(decays), np.array(scales), rounds)


def fit(limits: Limits, rounds: int) -> Blt:
    """The parameters with the least running error for a given ε, and no more buffers than pay."""
    best, least = _fit(1, limits, rounds)
    for buffers in range(2, _MOST_BUFFERS + 1):
        found, error = _fit(buffers, limits, rounds)
        if not error < _WORTH_A_BUFFER * least:
            break
        best, least = found, error
    return best


def _fit(buffers: int, limits: Limits, rounds: int) -> tuple[Blt, float]:
    from scipy import optimize, special  # which come with dp-accounting

    def parameters(free: Array) -> tuple[Array, Array]:
        """Any numbers give decays below 1, and scales that add up to less than 1."""
        return special.expit(free[:buffers]), 0.999 * special.softmax([0, *free[buffers:]])[1:]

    def cost(free: Array) -> float:
        decays, scales = parameters(free)
        error = _sensitivity(decays, scales, limits, rounds) * _running_error(decays, scales, rounds)
        return float(np.log(error))

    memories = np.geomspace(1 + rounds / limits.within(rounds), 1, buffers, endpoint=False)
    start = np.concatenate([np.log(memories), -np.log(memories) / 2])
    found = optimize.minimize(cost, start, method="L-BFGS-B", bounds=[(-12, 12)] * len(start), tol=1e-12)
    decays, scales = parameters(found.x)
    # Rounded, so that every machine finds the same.
    blt = Blt(decays=tuple(round(1 - short(1 - x), 12) for x in decays), scales=tuple(map(short, scales)))
    return blt, float(np.exp(found.fun))


def _sensitivity(decays: Array, scales: Array, limits: Limits, rounds: int) -> float:
    gap, times = min(limits.separation, rounds), limits.within(rounds)
    length = -(-rounds // gap) * gap
    column = np.append(1, np.einsum("ij,j->i", decays ** np.arange(length - 1)[:, None], scales))
    total = column.reshape(-1, gap).cumsum(axis=0)
    total[times:] -= total[:-times].copy()
    return float(np.sqrt(np.sum(total.ravel()[:rounds] ** 2)))


def _running_error(decays: Array, scales: Array, rounds: int) -> float:
    # Without new draws, a round multiplies the buffers by diag(θ) − 1ωᵀ, which is similar to this matrix.
    roots = np.sqrt(scales)
    rates, vectors = np.linalg.eigh(np.diag(decays) - np.outer(roots, roots))
    taken_back = np.einsum("ij,j->i", rates ** np.arange(rounds - 1)[:, None], (roots @ vectors) ** 2)
    left = np.append(1, 1 - taken_back.cumsum())  # of one draw, in the sums from its own round on
    return float(np.sqrt(np.cumsum(left**2).mean()))
