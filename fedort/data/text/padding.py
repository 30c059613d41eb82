"""Lays rows of tokens out as a model's arrays, and cuts a batch down to its own longest row."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import IGNORED, Field, Signature
from fedort.data.dataset import Dataset, Stream

DEFAULT_LENGTH = 512
_MASK, _TYPES, _POSITIONS = "attention_mask", "token_type_ids", "position_ids"


@dataclass(frozen=True)
class Tokens:
    """One example. `labels` and `types` have a value for each token, if the task has them."""

    ids: Sequence[int]
    labels: Sequence[int] | None = None
    types: Sequence[int] | None = None


def token_input(signature: Signature) -> Field:
    """The model's input of tokens, after checking that a tokenizer can give all the others too."""
    inputs = [field for field in signature if not field.target]
    others = [field for field in inputs if field.name not in (_MASK, _TYPES, _POSITIONS)]
    if len(others) != 1 or len(others[0].shape) != 1 or not others[0].dtype.startswith("int"):
        raise InputError(
            f"data.tokenizer needs a model that takes a row of tokens, and at most {_MASK}, {_TYPES} and "
            f"{_POSITIONS}. This one takes {listing(field.name for field in inputs)}; "
            "model.inputs can pin others"
        )
    return others[0]


def max_length(schema: Schema, signature: Signature) -> int:
    fixed = token_input(signature).shape[0] if signature else None
    return min(schema.max_length or fixed or DEFAULT_LENGTH, fixed or 2**31)


def as_dataset(
    examples: Iterable[Tokens], schema: Schema, signature: Signature, pad: int, source: str
) -> Dataset:
    """Rows that are padded to the greatest length as they are read. Until then they take no room for that."""
    parts: dict[str, list[Array]] = {"ids": [], "labels": [], "types": []}
    for example in examples:
        for key, values in vars(example).items():
            parts[key] += [] if values is None else [np.array(values, np.int32)]
    lengths, field = np.array([len(ids) for ids in parts["ids"]]), token_input(signature)
    flat, starts = (
        {key: np.concatenate(rows) for key, rows in parts.items() if rows},
        lengths.cumsum() - lengths,
    )
    if field.high is not None and (largest := max(flat["ids"].max(), pad)) > field.high:
        raise InputError(
            f"{source}: data.tokenizer gives token {largest}, and the model has only {field.high + 1}"
        )
    positions = np.arange(field.shape[0] or max_length(schema, signature))

    def read(rows: Array) -> dict[str, Array]:
        is_real = positions < lengths[rows, None]
        places = np.where(is_real, starts[rows, None] + positions, 0)

        def padded(key: str, fill: int) -> Array:
            return np.where(is_real, flat[key][places] if key in flat else fill, fill)

        given = {
            field.name: padded("ids", pad),
            _MASK: is_real,
            _TYPES: padded("types", 0),
            _POSITIONS: positions * is_real,
        }
        return {
            f.name: (padded("labels", IGNORED) if f.target else given[f.name]).astype(f.dtype)
            for f in signature
            if "labels" in flat or not f.target
        }

    data = Dataset({}, source, Stream(read, np.arange(len(lengths))))
    return data if Path(source).is_file() else data.cached(math.inf)  # a worker could not open it again


def trimmed(batch: Dataset, schema: Schema, signature: Signature) -> Dataset:
    """A batch of text without the columns that hold only padding."""
    if (lengths := row_lengths(batch, schema, signature)) is None:
        return batch
    free, length = (field.name for field in signature if field.shape == (None,)), lengths.max(initial=2)
    cut = {name: np.ascontiguousarray(batch.arrays[name][:, :length]) for name in free}
    return replace(batch, arrays={**batch.arrays, **cut}, schema=schema)


def row_lengths(batch: Dataset, schema: Schema, signature: Signature) -> Array | None:
    """Where each row's padding begins, in a batch of text that can be trimmed."""
    if not schema.tokenizer or not (free := [field for field in signature if field.shape == (None,)]):
        return None
    if _MASK in batch.arrays:
        is_real = batch.arrays[_MASK] != 0
    elif labels := next((field for field in free if field.target), None):
        is_real = batch.arrays[labels.name] != IGNORED
    else:
        return None
    return np.asarray((is_real * np.arange(1, is_real.shape[1] + 1)).max(axis=1, initial=2))
