"""A model's signature: the arrays that it needs for each example."""

import math
from typing import Literal

import msgspec

_LONGEST_AXIS = 2**16
IGNORED = -100  # the label of a token that has no loss, as in PyTorch


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One named array of the data: a model input or a target."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]  # of one example; None where any size will do
    target: bool = False
    low: int | None = None  # the values allowed, for class labels, table rows and probabilities
    high: int | None = None
    ignored: int | None = None  # a label that may lie outside that range
    survival: bool = False  # whether it is a time, and then 1 if the event happened or 0 if that is censored
    shifted: bool = False  # whether each position is judged by the next one's label, as in a language model

    @property
    def per_token(self) -> bool:
        """Whether it is a row of class labels."""
        return self.target and self.dtype == "int64" and len(self.shape) == 1 and self.shape != (1,)

    @property
    def most_values(self) -> int:
        """An upper bound on the number of values in one example, for checking what a device reports."""
        return math.prod(size or _LONGEST_AXIS for size in self.shape)


Signature = tuple[Field, ...]


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model predicts, as the loss's main term reads it.

    That is one of `count` classes, any of `count` labels, `count` values, a risk, or each next token. Two
    classes may have one score.
    """

    kind: Literal["classes", "labels", "values", "risk", "tokens"]
    count: int
    loss: str
    output: str
    target: str
    axis: int | None = None  # of the scores, along which they have the `count`
    is_dense: bool = False  # whether an example has many, as in a mask or a line of text
    through: str | None = None  # what turns the scores into the model's output, such as a Sigmoid
