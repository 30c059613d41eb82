"""A model's signature: the arrays that it needs for each example."""

import math

import msgspec

_LONGEST_AXIS = 2**16


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One named array of the data: a model input or a target."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]  # of one example; None where any size will do
    target: bool = False
    low: int | None = None  # the values allowed, for class labels, table rows and probabilities
    high: int | None = None
    ignored: int | None = None  # a label that may lie outside that range

    @property
    def most_values(self) -> int:
        """An upper bound on the number of values in one example, for checking what a device reports."""
        return math.prod(size or _LONGEST_AXIS for size in self.shape)


Signature = tuple[Field, ...]
