"""Checks all data against the model's signature before it reaches ONNX Runtime.

ORT answers a label outside the classes, an empty batch, a big-endian array or a target of another
shape with a wrong number or a crash. So harmless differences are converted here, and the rest refused.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing, shape_text
from fedort.core.signature import IGNORED, Field, Signature
from fedort.data.dataset import Dataset, Stream
from fedort.data.lazy import Lazy, to_numpy


def conform(arrays: Mapping[str, Any], signature: Signature, source: str, raw: str | None = None) -> Dataset:
    """Check and convert named arrays. The field named `raw` keeps its number type, for preprocessing."""
    keys = {field: array_key(field, signature, arrays, source) for field in signature}
    values = {field: arrays[key] for field, key in keys.items()}
    lazy = {field: values.pop(field) for field in signature if isinstance(values[field], Lazy)}

    def check(field: Field, part: Any, rows: Array | None = None) -> Array:
        return conform_array(part, field, f"{source}: array {keys[field]}", rows, field.name == raw)

    def read(rows: Array) -> dict[str, Array]:
        return {field.name: check(field, array.fetch(rows), rows) for field, array in lazy.items()}

    held = {field: check(field, array) for field, array in values.items()}
    counts = {keys[field]: len((held | lazy)[field]) for field in signature}
    if len(set(counts.values())) > 1:
        sizes = listing(f"{key} has {count}" for key, count in counts.items())
        raise InputError(f"{source}: the arrays must hold the same number of examples, but {sizes}")
    stream = Stream(read, np.arange(max(counts.values()))) if lazy else None
    return Dataset({field.name: array for field, array in held.items()}, source, stream)


def conform_array(
    values: Any, field: Field, place: str, rows: Array | None = None, raw: bool = False
) -> Array:
    """Check and convert one field's values. For a batch, `rows` gives its row numbers, for messages."""
    try:
        array = to_numpy(values)
    except ValueError:
        raise InputError(f"{place} is ragged: its examples must all have one shape") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} holds {array.dtype.name} values, and the model needs real numbers")
    if array.ndim == 0 or array.size == 0:
        is_cache = array.ndim > 2 and len(array) and not field.target
        hint = f'; to leave an input empty, set model.inputs = {{ "{field.name}" = [] }}' * bool(is_cache)
        raise InputError(f"{place} has no examples: its shape is {shape_text(array.shape)}{hint}")
    array = _reshape(_from_one_hot(array, field), field, place, len(array) if rows is None else None)
    if fault := first_fault(array, field):
        at, cause = fault
        raise InputError(f"{place} has {array[at]} in row {at[0] if rows is None else rows[at[0]]}: {cause}")
    return array if raw else np.ascontiguousarray(array, dtype=field.dtype)


def array_key(field: Field, signature: Signature, names: Collection[str], source: str) -> str:
    """Which of `names` holds a field's array."""
    for key in (keys := names_for(field, signature)):
        if key in names:
            return key
    raise InputError(f"{source}: no array named {' or '.join(keys)}; it has {listing(names)}")


def names_for(field: Field, signature: Signature) -> list[str]:
    """The names that a field's array may have: its own, and x, y or target where that is unambiguous."""
    aliases = ("target", "y", *["labels"] * (field.ignored == IGNORED)) if field.target else ("x",)
    alone = sum(other.target == field.target for other in signature) == 1
    taken = {other.name for other in signature}
    return [field.name, *(alias for alias in aliases if alone and alias not in taken)]


def _from_one_hot(array: Array, field: Field) -> Array:
    """Class numbers in place of one-hot rows."""
    is_class = field.target and field.dtype == "int64" and field.high and not field.shape
    if is_class and array.shape[1:] == ((field.high or 0) + 1,) and is_one_hot(array):
        return np.asarray(array.argmax(1))
    return array


def is_one_hot(rows: Array) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _reshape(array: Array, field: Field, place: str, count: int | None) -> Array:
    """Add or drop axes of size one; any other difference in shape would need a guess."""

    def fits(have: tuple[int, ...], want: tuple[int | None, ...]) -> bool:
        return len(have) == len(want) and all(w in (None, h) for h, w in zip(have, want, strict=True))

    if fits(array.shape[1:], field.shape):
        return array
    essential = tuple(size for size in array.shape[1:] if size != 1)
    if fits(essential, tuple(size for size in field.shape if size != 1)):
        sizes = iter(essential)
        return array.reshape(len(array), *(1 if size == 1 else next(sizes) for size in field.shape))
    hint = ""
    if field.target and field.high and field.dtype == "int64" and array.shape[-1] == field.high + 1:
        hint = "; give class numbers, not one-hot rows (argmax over the last axis)"
    elif not field.target and fits((array.shape[-1], *array.shape[1:-1]), field.shape):
        hint = "; move the channels from the last axis to axis 1"
    raise InputError(
        f"{place} has shape {shape_text((count, *array.shape[1:]))}, and the model needs "
        f"{shape_text((count, *field.shape))}{hint}"
    )


def first_fault(array: Array, field: Field) -> tuple[tuple[int, ...], str] | None:
    """The index of the first value that a field cannot take, and the reason; or None."""
    for wrong, cause in _suspects(array, field):
        if wrong.any():
            return tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape))), cause
    return None


def _suspects(array: Array, field: Field) -> Iterator[tuple[Array, str]]:
    wanted = np.dtype(field.dtype)
    least, most = array.min().item(), array.max().item()  # NaN, if there is one
    if not (np.isfinite(least) and np.isfinite(most)):
        yield ~np.isfinite(array), "NaN and infinity cannot be used"
    if wanted.kind != "f" and array.dtype.kind == "f":
        yield array != np.round(array), "the model needs whole numbers here"

    if field.survival and array.shape[1:] == (2,):
        is_odd = ~np.isin(array, (0, 1)) & [False, True]
        yield is_odd, "Cox's target is the time and then the event, which is 1 if it happened and 0 if not"

    low, high = field.low, field.high
    if low is not None and high is not None:
        if not low <= least <= most <= high:
            cause = f"the model takes {low} to {high} here"
            if field.target and wanted.kind != "f":
                cause = f"the model has {high + 1} classes, labelled 0 to {high}"
            yield ((array < low) | (array > high)) & (array != field.ignored), cause
    else:
        smallest, largest = _limits(wanted)
        if not smallest <= least <= most <= largest:
            yield (array < smallest) | (array > largest), f"that does not fit in {wanted.name}"


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
