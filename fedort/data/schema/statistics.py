"""Federated statistics: each feature's pooled mean and deviation, from sums that each site computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import add
from typing import Self

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset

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

    def as_sums(self) -> Array:
        """Exact fractions that simply add up over sites, as secure aggregation needs.

        Their squares are about zero.
        """
        counts, sums, squares = (
            np.array([*map(Fraction, x)]) for x in (self.counts, self.sums, self.squares)
        )
        return np.concatenate([counts, sums, squares + sums**2 / np.maximum(counts, 1)])

    @classmethod
    def from_sums(cls, total: Array) -> Self:
        counts, sums, squares = total.reshape(3, -1)
        centred = np.maximum(squares - sums**2 / np.maximum(counts, 1), 0)
        return cls(*(x.astype(float) for x in (counts, sums, centred)))


def channel_axis(schema: Schema, shape: tuple[int | None, ...]) -> int:
    """The axis of one example that holds its channels or features: 0 or the last, usually by its shape."""
    if schema.layout:
        return 0 if schema.layout == "channels-first" else len(shape) - 1
    likeness: dict[int | None, int] = {1: 2, 3: 2, 4: 1}
    return 0 if len(shape) > 2 and likeness.get(shape[0], 0) >= likeness.get(shape[-1], 0) else len(shape) - 1


def feature_count(schema: Schema, signature: Signature) -> int:
    """How many means the model's input has: one for each feature, or for each channel of a picture."""
    shape = signature[0].shape or (1,)
    if (count := shape[channel_axis(schema, shape)]) is None:
        raise InputError(
            f"data.standardize, mean and std need a fixed number of features, and the model's "
            f"{signature[0].name} has none; set model.input_shape or data.layout"
        )
    return count


def quantity(schema: Schema, signature: Signature) -> tuple[Field, int]:
    """The target that can be standardized, and how many means it has: one for each value of a vector."""
    targets = [field for field in signature if field.target]
    if (
        len(targets) != 1
        or (field := targets[0]).high is not None
        or field.survival
        or field.dtype != "float32"
    ):
        raise InputError(
            "data.standardize_target, target_mean and target_std need a model with one target, which "
            "is a quantity"
        )
    count = field.shape[0] or 1 if len(field.shape) == 1 else 1
    for key in "target_mean", "target_std":
        if len(values := getattr(schema, key) or [0]) not in (1, count):
            raise InputError(f"data.{key} has {len(values)} values, and the model's target takes {count}")
    return field, count


def moment_count(schema: Schema, signature: Signature) -> int:
    """How many features and targets the clients measure."""
    features = feature_count(schema, signature) if schema.measures_features else 0
    return features + (quantity(schema, signature)[1] if schema.measures_target else 0)


def measure(data: Dataset, schema: Schema, signature: Signature, least: int = MIN_VALUES) -> Moments:
    """A site's moments. Missing values do not count."""
    parts = [_moments(chunks, width, least) for width, chunks in measured_values(data, schema, signature)]
    return Moments(*np.concatenate(parts, axis=1))


def measured_values(
    data: Dataset, schema: Schema, signature: Signature
) -> Iterator[tuple[int, Iterable[Array]]]:
    """What the schema awaits statistics of: the first input after `scale`, and then the target.

    Each has a number of features, and chunks of values by example, position and feature.
    """

    def chunks(name: str, axis: int, width: int, scale: float) -> Iterator[Array]:
        for chunk in data.chunks():
            values = np.ascontiguousarray(np.moveaxis(chunk.arrays[name], axis, -1), np.float64)
            yield values.reshape(len(chunk), -1, width) * scale

    if schema.measures_features:
        field, width = signature[0], feature_count(schema, signature)
        yield width, chunks(field.name, 1 + channel_axis(schema, field.shape), width, schema.scale or 1)
    if schema.measures_target:
        target, width = quantity(schema, signature)
        yield width, chunks(target.name, -1, width, 1)


def _moments(chunks: Iterable[Array], width: int, least: int) -> Array:
    total, examples = Moments(*np.zeros((3, width))), np.zeros(width)
    for values in chunks:
        present = ~np.isnan(values)
        counts, sums = present.sum(axis=(0, 1)).astype(float), np.nansum(values, axis=(0, 1))
        total += Moments(counts, sums, np.nansum((values - sums / np.maximum(counts, 1)) ** 2, axis=(0, 1)))
        examples += present.any(axis=1).sum(axis=0)
    return np.asarray(np.array([total.counts, total.sums, total.squares]) * (examples >= least))


def pooled(sites: Mapping[str, Moments]) -> Moments:
    """The sites' moments together, added in sorted order."""
    return reduce(add, (sites[client] for client in sorted(sites)))


def standardized(schema: Schema, signature: Signature, total: Moments) -> Schema:
    """The schema with the means and deviations that it awaits."""
    split = feature_count(schema, signature) if schema.measures_features else 0
    if not total.counts.all():
        at, names = int(total.counts.argmin()), schema.features or ()
        feature = "the target" if at >= split else names[at] if len(names) == split else f"feature {at}"
        key, instead = ("_target", "target_") if at >= split else ("", "")
        raise InputError(
            f"data.standardize{key}: no client has {MIN_VALUES} values of {feature}, and the sums of "
            "fewer would "
            f"give them away; set data.{instead}mean and data.{instead}std instead, or standardize{key} "
            "= false"
        )
    means, deviations = _means_and_deviations(total)
    if schema.measures_target:
        schema = replace(schema, target_mean=tuple(means[split:]), target_std=tuple(deviations[split:]))
    return replace(schema, mean=tuple(means[:split]), std=tuple(deviations[:split])) if split else schema


def for_site(schema: Schema, data: Dataset, signature: Signature) -> Schema:
    """The schema with this data's own statistics, if each site standardizes by its own."""
    if schema.standardize != "site":
        return schema
    shared = replace(schema, standardize=True)
    means, deviations = _means_and_deviations(
        measure(data, replace(shared, standardize_target=False), signature, 1)
    )
    return replace(shared, mean=tuple(means), std=tuple(deviations))


def _means_and_deviations(total: Moments) -> tuple[Sequence[float], Sequence[float]]:
    deviations = np.sqrt(total.squares / np.maximum(total.counts, 1))
    constant = deviations <= 1e-12 * np.abs(total.means)  # nothing but rounding, so leave it unscaled
    return total.means.tolist(), np.where(constant, 1, np.minimum(deviations, 3e38)).tolist()
