"""The neighbour graph: which devices share secrets, and how many shares recover a secret."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice

# The chances, as powers of a half, that an attempt within the tolerances exposes a client, and that it fails.
SECRECY_BITS, SUCCESS_BITS = 40, 30
_SMALL = 64  # a cohort of up to this many has little to gain from a sparse graph


@dataclass(frozen=True)
class NeighbourGraph:
    """A Harary graph: devices sit on a ring in random order, each joined to the `degree` nearest."""

    size: int
    degree: int
    threshold: int
    least: int  # the fewest survivors whose sum may be unmasked

    def neighbours(self, seat: int) -> set[int]:
        reach = (self.degree + 1) // 2
        return {(seat + distance) % self.size for distance in range(-reach, reach + 1)} - {seat}

    def holders(self, seat: int) -> set[int]:
        """The seats that hold a share of this seat's secrets."""
        return self.neighbours(seat) | {seat}

    def connects(self, seats: Container[int]) -> bool:
        """Whether these seats form one connected part. If not, the sum of each part could be read."""
        taken = [seat for seat in range(self.size) if seat in seats]
        gaps = (after - seat for seat, after in zip(taken, [*taken[1:], taken[0] + self.size], strict=True))
        return sum(gap > (self.degree + 1) // 2 for gap in gaps) < 2


@lru_cache(maxsize=16)
def design(size: int, max_dropout: float, max_colluding: float, most: float = math.inf) -> NeighbourGraph:
    """The sparsest graph found that meets the secrecy and success bounds, or else the complete one.

    No sparse graph with more than `most` neighbours is tried.
    """
    colluding = math.floor(size * max_colluding + 1e-9)
    least = max(size - math.floor(size * max_dropout + 1e-9), min(size, colluding + 2))
    degree = 2
    while size > _SMALL and degree < size - 1 and degree <= most:
        if threshold := _threshold(size, degree, size - least, colluding):
            return NeighbourGraph(size, degree, threshold, least)
        degree += 2 if degree < 128 else degree // 8 * 2
    return NeighbourGraph(size, size - 1, least, least)


def _threshold(size: int, degree: int, dropped: int, colluding: int) -> int:
    """The highest share threshold that drop-outs allow, or 0 if that is too low against colluders.

    The tail probabilities are exact, as whole counts, and are summed over the devices.
    """
    reach, draws = degree // 2, math.comb(size - 1, degree)
    # Only a run of `reach` seats that all drop out or collude can cut the ring. It gets half of the chance.
    if size * math.comb(dropped + colluding, reach) << SECRECY_BITS + 1 > math.comb(size, reach):
        return 0
    at_most = accumulate(_ways(size - 1 - dropped, dropped, degree))
    threshold = sum(size * count << SUCCESS_BITS <= draws for count in at_most)
    exposing = sum(islice(_ways(colluding, size - 1 - colluding, degree), threshold, None))
    return threshold if size * exposing << SECRECY_BITS + 1 <= draws else 0


def _ways(marked: int, others: int, degree: int) -> Iterator[int]:
    """The ways to choose `degree` neighbours of whom none is marked, then one, and so on up to all."""
    fewest = max(0, degree - others)
    yield from [0] * fewest
    count = math.comb(marked, fewest) * math.comb(others, degree - fewest)
    for n in range(fewest, degree + 1):
        yield count
        count = count * ((marked - n) * (degree - n)) // ((n + 1) * (others - degree + n + 1))
