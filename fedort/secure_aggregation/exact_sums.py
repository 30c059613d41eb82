"""Encodes a survey's answer, whose numbers may have any size, so that it adds up exactly."""

from fractions import Fraction

import numpy as np

from fedort.codecs.packing import Packing
from fedort.core.arrays import Array
from fedort.rounds.messages import Task, Update, Wanted
from fedort.secure_aggregation.fixed_point import FixedPoint, OutOfRange

_SCALARS = ("examples", "loss", "correct", "labels")
# A real number is 16 digits of 32 bits, 6 of them after the point. Each has a word of 64, so no sum
# overflows.
_DIGITS, _UNIT = 16, 2**192
_LIMIT = 2 ** (32 * _DIGITS - 1)


class ExactSums:
    """Encodes counts in a word each, and other numbers in several. It has the methods of `FixedPoint`."""

    narrow = 0

    def __init__(self, task: Task) -> None:
        self._wanted = wanted = task.wanted or Wanted()
        self._names = _SCALARS if task.kind == "evaluate" else ()
        self.nbytes = 8 * (wanted.wholes + _DIGITS * (wanted.reals + len(self._names)))

    def step(self, clients: int, total_weight: float) -> float:
        return 1.0

    def check(self, update: Update) -> None:
        """Raise OutOfRange unless every number fits."""
        if not all(abs(value) < _LIMIT // _UNIT for value in self._apart(update)[1]):
            raise OutOfRange(f"a score of client {update.clients[0]} is too large, or not finite")

    def encode(self, update: Update, step: float) -> Array:
        self.check(update)
        counts, reals = self._apart(update)
        units = [round(Fraction(value) * _UNIT) for value in reals]
        # The highest digit keeps the sign.
        digits = [
            n >> 32 * at & (2**32 - 1 if at < _DIGITS - 1 else -1) for n in units for at in range(_DIGITS)
        ]
        return np.concatenate([counts.astype("<i8"), np.array(digits, "<i8")]).view(np.uint8)

    def decode_sum(self, content: Array, clients: tuple[str, ...], step: float) -> Update:
        counts, digits = np.split(content.view("<i8"), [self._wanted.wholes])
        rows = digits.reshape(-1, _DIGITS).tolist()
        reals = [Fraction(sum(digit << 32 * at for at, digit in enumerate(row)), _UNIT) for row in rows]
        scalars = {name: float(value) for name, value in zip(self._names, reals, strict=False)}
        statistics = np.array([*counts.tolist(), *reals[len(scalars) :]], float if scalars else object)
        return Update(clients, scalars, statistics=statistics if len(statistics) else None)

    def _apart(self, update: Update) -> tuple[Array, list[float]]:
        statistics = np.empty(0) if update.statistics is None else update.statistics
        if len(statistics) != self._wanted.wholes + self._wanted.reals:
            raise OutOfRange("the server expects another number of statistics than its task gives")
        counts, reals = np.split(statistics, [self._wanted.wholes])
        return counts, [*(update.scalars[name] for name in self._names), *reals.tolist()]


def encoding_for(task: Task, packing: Packing) -> FixedPoint | ExactSums:
    return FixedPoint(task, packing) if task.kind == "train" else ExactSums(task)
