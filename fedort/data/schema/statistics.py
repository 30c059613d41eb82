"""Federated statistics: each feature's pooled mean and deviation, from sums that each site computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.schema.preprocessing import channel_axis

MIN_VALUES = 5  # sums over fewer examples would reveal too much about each


@dataclass(frozen=True)
class Moments:
    """For each feature or channel: how many values, their sum, and their summed squares about their own mean.

    A plain sum of squares would lose the deviation of a feature whose mean is far from zero.
    """

    counts: Array
    sums: Array
    squares: Array

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / np.maximum(self.counts, 1))

    def __add__(self, other: "Moments") -> "Moments":
        counts = self.counts + other.counts
        between = (self.means - other.means) ** 2 * self.counts * other.counts / np.maximum(counts, 1)
        return Moments(counts, self.sums + other.sums, self.squares + other.squares + between)


def feature_count(schema: Schema, signature: Signature) -> int:
    """How many means the model's input has: one for each feature, or for each channel of a picture."""
    shape = signature[0].shape or (1,)
    if (count := shape[channel_axis(schema, shape)]) is None:
        raise InputError(
            f"data.standardize, mean and std need a fixed number of features, and the model's "
            f"{signature[0].name} has none; set model.input_shape or data.layout"
        )
    return count


def measure(data: Dataset, schema: Schema, signature: Signature) -> Moments:
    """Compute a site's moments of the first input, after `scale`. Missing values are not counted."""
    field, width = signature[0], feature_count(schema, signature)
    total, examples = Moments(*np.zeros((3, width))), np.zeros(width)
    for chunk in data.chunks():
        values = np.moveaxis(chunk.arrays[field.name], 1 + channel_axis(schema, field.shape), -1)
        values = np.ascontiguousarray(values, np.float64).reshape(len(chunk), -1, width) * (schema.scale or 1)
        present = ~np.isnan(values)
        counts, sums = present.sum(axis=(0, 1)).astype(float), np.nansum(values, axis=(0, 1))
        total += Moments(counts, sums, np.nansum((values - sums / np.maximum(counts, 1)) ** 2, axis=(0, 1)))
        examples += present.any(axis=1).sum(axis=0)
    enough = examples >= MIN_VALUES
    return Moments(total.counts * enough, total.sums * enough, total.squares * enough)


def standardized(schema: Schema, sites: Mapping[str, Moments]) -> Schema:
    """The schema with the pooled mean and deviation. Sites are added in sorted order, to be repeatable."""
    total = reduce(add, (sites[client] for client in sorted(sites)))
    if not total.counts.all():
        at, names = int(total.counts.argmin()), schema.features or ()
        feature = names[at] if len(names) == len(total.counts) else f"feature {at}"
        raise InputError(
            f"data.standardize: no client has {MIN_VALUES} values of {feature}, and the sums of fewer would "
            "give them away; set data.mean and data.std instead"
        )
    deviations = np.sqrt(total.squares / total.counts)
    constant = deviations <= 1e-12 * np.abs(total.means)  # nothing but rounding, so leave it unscaled
    deviations = np.where(constant, 1, np.minimum(deviations, 3e38))
    return replace(schema, mean=tuple(total.means.tolist()), std=tuple(deviations.tolist()))
