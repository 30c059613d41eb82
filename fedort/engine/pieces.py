"""Cuts a batch into the pieces over which its gradient is accumulated."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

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
    weights = [_weight(part, bundle) for part in parts]
    return [(part, weight / (sum(weights) or 1)) for part, weight in zip(parts, weights, strict=True)]


def _weight(batch: Dataset, bundle: Bundle) -> float:
    """What the loss divides by: the examples, or the labels that count, each with its class's weight."""
    what = bundle.index.prediction
    if (
        not what
        or what.loss not in ("cross-entropy", "focal", "next-token")
        or not (what.axis or what.is_dense)
    ):
        return len(batch)
    field = next(field for field in bundle.signature if field.name == what.target)
    labels = batch.arrays[field.name]
    labels = labels[:, 1:] if field.shifted else labels
    labels = labels[labels != field.ignored]
    term = next(term for term in bundle.index.settings["loss"] if term["kind"] == what.loss)
    return float(
        np.take(term["class_weights"], labels).sum()
        if term["class_weights"] and field.dtype == "int64"
        else labels.size
    )
