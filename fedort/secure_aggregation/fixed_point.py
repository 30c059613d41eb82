"""Fixed-point encoding of updates, since secure aggregation can add only whole numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedort.codecs.forms import magnitude
from fedort.codecs.packing import Packing
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.rounds.messages import Task, Update

_WIDER = 2**30  # how much larger than a change a statistic or a scalar may be


class OutOfRange(InputError):
    """A value is too large for `privacy.range`, so the sum could overflow."""


class FixedPoint:
    """Encodes an update: weight changes in 32 bits each, then BatchNorm's statistics and other numbers in 64.

    Each value is multiplied by its client's weight, and counted in steps that leave room for the cohort.
    """

    def __init__(self, task: Task, packing: Packing) -> None:
        assert task.masking is not None
        self._task, self._range = task, task.masking.range
        self._sizes, self._changes = packing.sizes, packing.changes
        self.narrow = sum(self._changes.values())
        self.wide = sum(self._sizes.values()) - self.narrow + len(task.measured)
        self.nbytes = 4 * self.narrow + 8 * self.wide

    def step(self, clients: int, total_weight: float) -> float:
        """The value of one unit. It leaves room below 2³¹ for each client's rounding."""
        if self._task.shares:  # their noise is whole on this grid, which fits the largest cohort
            return self._task.shares.grid
        return self._range * total_weight / (2**31 - 1 - clients)

    def check(self, update: Update) -> None:
        """Raise OutOfRange unless every value of the update fits."""
        narrow, wide = self._apart(update)
        measured = np.array([update.scalars[name] for name in self._task.measured]) / update.scale
        changes, others = max(map(magnitude, narrow)), max(map(magnitude, [*wide, measured]))
        if not (needed := max(changes, others / _WIDER)) <= self._range:
            raise OutOfRange(
                f"the update of client {update.clients[0]} needs a range of {needed:.3g}, and privacy.range "
                f"is {self._range:g}; raise that, and the same command goes on"
            )

    def quantize(self, update: Update, step: float) -> Update:
        """The same update in whole steps. A clipped one is rounded towards zero, so its norm cannot grow."""
        whole = np.trunc if self._task.clipping else np.rint
        vectors = {
            name: whole(np.multiply(vector, update.scale / step, dtype=np.float64))
            for name, vector in update.vectors.items()
        }
        measured = {name: float(whole(update.scalars[name] / step)) * step for name in self._task.measured}
        return replace(update, scalars=update.scalars | measured, vectors=vectors, scale=step, packed=())

    def encode(self, update: Update, step: float) -> Array:
        """One client's bytes, before they are masked."""
        self.check(update)
        update, content = self.quantize(update, step), np.empty(self.nbytes, np.uint8)
        narrow, wide = self._apart(update)
        scalars = [round(update.scalars[name] / step) for name in self._task.measured]
        for words, parts in zip(self._words(content), (narrow, [*wide, np.array(scalars)]), strict=True):
            np.concatenate(parts, out=words, casting="unsafe")
        return content

    def decode(self, content: Array, step: float) -> tuple[dict[str, Array], dict[str, float]]:
        """Decode a sum into its vectors, in steps, and its scalars."""
        narrow, wide = self._words(content)
        vectors = {}
        for name, size in self._sizes.items():
            changes = self._changes[name]
            vectors[name] = np.concatenate([narrow[:changes], wide[: size - changes]], dtype=np.float64)
            narrow, wide = narrow[changes:], wide[size - changes :]
        return vectors, dict(zip(self._task.measured, (wide * step).tolist(), strict=True))

    def decode_sum(self, content: Array, clients: tuple[str, ...], step: float) -> Update:
        vectors, measured = self.decode(content, step)
        return Update(clients, measured, vectors, step)

    def _apart(self, update: Update) -> tuple[list[Array], list[Array]]:
        """Each vector's values that take 32 bits, and those that take 64."""
        vectors = [(update.vectors[name], changes) for name, changes in self._changes.items()]
        return [vector[:at] for vector, at in vectors], [vector[at:] for vector, at in vectors]

    def _words(self, content: Any) -> tuple[Array, Array]:
        return content[: 4 * self.narrow].view("<i4"), content[4 * self.narrow :].view("<i8")
