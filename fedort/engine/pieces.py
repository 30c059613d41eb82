"""Cuts a batch into the pieces over which its gradient is accumulated."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fedort.core.arrays import Array
from fedort.data.dataset import Dataset
from fedort.data.text.padding import trimmed
from fedort.store.bundle import Bundle


def cuts(examples: int, size: int, bundle: Bundle) -> Iterator[slice]:
    """Runs of so many examples. A last one that is too short for the model joins the one before."""
    starts = list(range(0, examples, size))
    if len(starts) > 1 and examples - starts[-1] < bundle.index.smallest_batch:
        del starts[-1]
    return (slice(*ends) for ends in pairwise([*starts, examples]))


def pieces(batch: Dataset, size: int, bundle: Bundle) -> list[tuple[Dataset, float]]:
    """Each piece, with its share of the batch's loss."""
    parts = [
        trimmed(batch.take(rows), batch.schema, bundle.signature) for rows in cuts(len(batch), size, bundle)
    ]
    weights = [float(loss_weights(part, bundle)[0].sum()) for part in parts]
    return [(part, weight / (sum(weights) or 1)) for part, weight in zip(parts, weights, strict=True)]


def loss_weights(batch: Dataset, bundle: Bundle) -> tuple[Array, Array]:
    """Each example's part of what the loss divides by, with the classes' weights and without.

    That is 1, or the number of its labels that count.
    """
    what = bundle.index.prediction
    if (
        not what
        or what.loss not in ("cross-entropy", "focal", "next-token")
        or not (what.axis or what.is_dense)
    ):
        return np.ones(len(batch)), np.ones(len(batch))
    field = next(field for field in bundle.signature if field.name == what.target)
    labels = batch.arrays[field.name]
    labels = (labels[:, 1:] if field.shifted else labels).reshape(len(batch), -1)
    counts = labels != field.ignored
    term = next(term for term in bundle.index.settings["loss"] if term["kind"] == what.loss)
    is_weighted = term["class_weights"] and field.dtype == "int64"
    weights = np.take(term["class_weights"], labels * counts) * counts if is_weighted else counts
    return weights.sum(axis=1), counts.sum(axis=1)
