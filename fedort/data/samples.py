"""Made-up data for tracing and checking a model. Its rows differ, so that mixing them up shows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from fedort.core.arrays import Array
from fedort.core.signature import Field

Sizes = tuple[int, int]  # of the batch, and of every other free axis
# Masks of differing lengths; masks that hide only the last position; or numbers above one.
Style = Literal["ragged", "even", "counts"]
Feeds = Mapping[str, Array]


def sample(field: Field, sizes: Sizes, random: np.random.Generator, style: Style = "ragged") -> Array:
    """Values that any operator accepts: positive and below one, or valid indices.

    Other integers may be masks, lengths or counts, so `style` chooses between ways to make them up.
    """
    shape = (sizes[0], *(size or sizes[1] for size in field.shape))
    if field.high is not None:
        return random.integers(field.low or 0, field.high + 1, shape).astype(field.dtype)
    if np.dtype(field.dtype).kind == "f":
        return random.uniform(0.05, 0.95, shape).astype(field.dtype)
    if field.dtype == "uint8":
        return random.integers(0, 256, shape, np.uint8)
    if style == "counts":
        return random.integers(2, 5, shape).astype(field.dtype)
    # Perhaps a length, or a mask of either sense, which then needs both values in each row.
    if len(shape) == 1 or shape[-1] == 1:
        return np.ones(shape, field.dtype)
    kept = np.arange(shape[-1]) < shape[-1] - 1 if style == "even" else _kept(shape, -1, shape[-1] - 1)
    return np.broadcast_to(kept, shape).astype(field.dtype, order="C")


def example_size(fields: Sequence[Field], free: int) -> int:
    return sum(math.prod(size or free for size in field.shape) for field in fields)


def made_up_batch(signature: Sequence[Field], sizes: Sizes) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {field.name: sample(field, sizes, random) for field in signature}


def ragged(feeds: Feeds, fields: Sequence[Field], padding: Mapping[str, float]) -> Iterator[Feeds]:
    """The batch as sequences of differing lengths, padded on the right and then on the left.

    `padding` has the value to pad with, for each input that may hold tokens, a mask or a length.
    """
    longest = min((array.shape[1] for array in feeds.values() if array[0].size > 1), default=1)

    def padded(field: Field, left: bool) -> Array:
        array = feeds[field.name]
        is_float = array.dtype.kind == "f"
        if array[0].size == 1:
            if is_float or field.high is not None:
                return array
            numbers = np.arange(len(array)) % 2 if array.dtype == bool else _lengths(len(array), longest)
            return numbers.reshape(array.shape).astype(array.dtype)
        axis = 1 if is_float else -1
        kept = _kept(array.shape, axis, array.shape[axis])
        is_mask = not is_float and array.max() == 1
        content = np.full_like(array, padding[field.name] != 1) if is_mask else array
        return np.where(np.flip(kept, axis) if left else kept, content, padding[field.name]).astype(
            array.dtype
        )

    for left in (False, True) if padding else ():
        yield {f.name: padded(f, left) if f.name in padding else feeds[f.name] for f in fields}


def _lengths(count: int, longest: int) -> Array:
    """A length from 1 to `longest` for each row. Neighbours differ wherever they can."""
    choices = list(dict.fromkeys(max(1, n) for n in (longest // 2, longest, 1, longest - 1, longest // 3)))
    return np.resize(choices, count)


def _kept(shape: tuple[int, ...], axis: int, longest: int) -> Array:
    """True where an example's sequence along this axis has not ended yet."""
    places = np.indices(shape, sparse=True)
    return np.broadcast_to(places[axis] < _lengths(shape[0], longest)[places[0]], shape)
