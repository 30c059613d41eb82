"""Scales and standardizes the model's first input: (x · scale − mean) / std."""

from dataclasses import replace
from functools import partial

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset

_CHUNK_VALUES = 2**18


def channel_axis(schema: Schema, shape: tuple[int | None, ...]) -> int:
    """The axis of one example that holds its channels or features: 0 or the last, usually by its shape."""
    if schema.layout:
        return 0 if schema.layout == "channels-first" else len(shape) - 1
    likeness: dict[int | None, int] = {1: 2, 3: 2, 4: 1}
    return 0 if len(shape) > 2 and likeness.get(shape[0], 0) >= likeness.get(shape[-1], 0) else len(shape) - 1


def preprocess(data: Dataset, schema: Schema, signature: Signature) -> Dataset:
    """Apply the schema's scale, mean and std to a dataset, which keeps the schema for training."""
    assert not schema.awaits_statistics
    data = replace(data, schema=schema)
    if not schema.preprocesses:
        return data
    return data.map(signature[0].name, partial(apply, schema=schema, field=signature[0], source=data.source))


def mean_and_std(schema: Schema, field: Field) -> tuple[Array, Array]:
    """The schema's mean and std, shaped to broadcast over the field's examples."""
    along = (-1, *(1,) * (len(field.shape) - 1 - channel_axis(schema, field.shape))) if field.shape else (-1,)
    return np.reshape(schema.mean or 0, along), np.reshape(schema.std or 1, along)


def apply(raw: Array, schema: Schema, field: Field, source: str) -> Array:
    """Preprocess one array.

    It works in float64, so a feature far from zero keeps its digits until centred.
    """
    mean, std = mean_and_std(schema, field)
    result = np.empty(raw.shape, field.dtype)
    step = max(1, _CHUNK_VALUES // raw[0].size)
    for at in range(0, len(raw), step):
        values = (raw[at : at + step].astype(np.float64) * (schema.scale or 1) - mean) / std
        values[np.isnan(values)] = 0  # a missing value, which becomes the mean
        if np.abs(values).max() > np.finfo(field.dtype).max:
            raise InputError(f"{source}: data.scale, mean and std make a value too large for {field.dtype}")
        result[at : at + step] = values
    return result
