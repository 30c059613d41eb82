"""Robust reducers, which replace the mean to withstand bad clients."""

from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import numpy as np

from fedort.aggregation.updates import Updates
from fedort.core.arguments import checked
from fedort.core.arrays import Array


class Reducer(Protocol):
    """Combines a round's updates into one vector.

    One that cannot work with few clients also has `least_clients`, which is checked at start-up.
    """

    def reduce(self, updates: Updates) -> Array:
        """The vector to use in place of the updates' mean."""
        ...


@dataclass(frozen=True)
class Median:
    """The coordinate-wise median, unweighted. Yin et al. 2018."""

    def reduce(self, updates: Updates) -> Array:
        return np.concatenate([_middle(block, (len(block) - 1) // 2) for block in updates.blocks()])


@checked
@dataclass(frozen=True)
class TrimmedMean:
    """The coordinate-wise mean, unweighted, with ⌊trim·n⌋ values cut from each end. Yin et al. 2018."""

    trim: float = 0.1

    def reduce(self, updates: Updates) -> Array:
        cut = int(self.trim * len(updates) + 1e-9)  # 0.29 × 100 falls just short of 29
        return np.concatenate([_middle(block, cut) for block in updates.blocks()])


@checked
@dataclass(frozen=True)
class Krum:
    """The mean of the `keep` updates closest to their n − f − 2 neighbours. Blanchard et al. 2017."""

    byzantine: int
    _: KW_ONLY
    keep: int = 1

    @property
    def least_clients(self) -> int:
        return max(2 * self.byzantine + 3, self.byzantine + self.keep)

    def reduce(self, updates: Updates) -> Array:
        products = np.zeros((len(updates), len(updates)))
        for block in updates.blocks():
            products += block @ block.T
        distances = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
        np.fill_diagonal(distances, np.inf)
        scores = np.sort(distances)[:, : len(updates) - self.byzantine - 2].sum(axis=1)
        clients, total = list(updates), np.zeros(updates.size)
        for at in np.argsort(scores, kind="stable")[: self.keep]:
            total += updates[clients[at]]
        return total / self.keep


def _middle(block: Array, cut: int) -> Array:
    mean: Array = np.sort(block, axis=0)[cut : len(block) - cut].mean(axis=0)
    return mean
