"""Scales and standardizes the model's first input, and a target that is a quantity."""

from dataclasses import replace
from functools import partial

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset
from fedort.data.schema.statistics import channel_axis, for_site, quantity

_CHUNK_VALUES = 2**18


def preprocess(data: Dataset, schema: Schema, signature: Signature, site: Schema | None = None) -> Dataset:
    """Apply the schema's scale, means and deviations to a dataset, which keeps the schema for training.

    `site` has the statistics to use if each site has its own. By default they are those of this dataset.
    """
    assert not schema.awaits_statistics
    data, own = replace(data, schema=schema), site or for_site(schema, data, signature)
    if own.preprocesses:
        data = data.map(signature[0].name, partial(apply, schema=own, field=signature[0], source=data.source))
    if own.scales_target and any(field.target for field in signature):
        mean, std = np.array(own.target_mean or 0), np.array(own.target_std or 1)
        data = data.map(quantity(own, signature)[0].name, lambda y: ((y - mean) / std).astype(y.dtype))
    return data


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
