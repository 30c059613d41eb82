"""Who shares secrets with whom, and how many shares give a secret back."""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

# The chances, as powers of a half, that an attempt within the tolerances exposes a client, and that it fails.
SECRECY_BITS, SUCCESS_BITS = 40, 30
_SMALL = 64  # a cohort of up to this many has little to gain from a sparse graph


@dataclass(frozen=True)
class Graph:
    """The devices sit on a ring in a random order, and each is joined to the `degree` nearest."""

    size: int
    degree: int
    threshold: int
    least: int  # survivors, below which nothing is unmasked

    def neighbours(self, seat: int) -> set[int]:
        reach = (self.degree + 1) // 2
        return {(seat + distance) % self.size for distance in range(-reach, reach + 1)} - {seat}

    def holders(self, seat: int) -> set[int]:
        """Those who have a share of this seat's secrets."""
        return self.neighbours(seat) | {seat}

    def connects(self, seats: Container[int]) -> bool:
        """Otherwise, the sum of each part could be read."""
        taken = [seat for seat in range(self.size) if seat in seats]
        gaps = (after - seat for seat, after in zip(taken, [*taken[1:], taken[0] + self.size], strict=True))
        return sum(gap > (self.degree + 1) // 2 for gap in gaps) < 2


@lru_cache(maxsize=16)
def design(size: int, max_dropout: float, max_colluding: float) -> Graph:
    """A sparse graph that meets both chances, or else the complete one."""
    colluding = math.floor(size * max_colluding + 1e-9)
    least = max(size - math.floor(size * max_dropout + 1e-9), min(size, colluding + 2))
    degree = 2
    while size > _SMALL and degree < size - 1:
        if threshold := _threshold(size, degree, size - least, colluding):
            return Graph(size, degree, threshold, least)
        degree += 2 if degree < 128 else degree // 8 * 2
    return Graph(size, size - 1, least, least)


def _threshold(size: int, degree: int, dropped: int, colluding: int) -> int:
    """The highest that drop-outs allow, or 0 if that is too low against colluders.

    The tails are exact, in whole numbers of ways, and are summed over the devices.
    """
    reach, draws = degree // 2, math.comb(size - 1, degree)
    # Only a run of `reach` seats that all drop out or collude can cut the ring. It gets half of the chance.
    if size * math.comb(dropped + colluding, reach) << SECRECY_BITS + 1 > math.comb(size, reach):
        return 0

    def ways(marked: int) -> list[int]:  # for a device to have each number of marked neighbours
        return [math.comb(marked, n) * math.comb(size - 1 - marked, degree - n) for n in range(degree + 1)]

    at_most = accumulate(ways(size - 1 - dropped))
    threshold = sum(size * count << SUCCESS_BITS <= draws for count in at_most)
    return threshold if size * sum(ways(colluding)[threshold:]) << SECRECY_BITS + 1 <= draws else 0
