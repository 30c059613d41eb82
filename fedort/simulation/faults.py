"""Simulated attacks by faulty clients, for testing the robust reducers."""

from functools import partial

import numpy as np

from fedort.config.settings import Faulty
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.randomness import generator
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset
from fedort.rounds.messages import Task


def check_fault(fault: Faulty | None, signature: Signature) -> None:
    if fault and fault.kind == "label-flip" and not _labels(signature):
        raise InputError("fleet.faulty: label-flip needs a classifier")


def corrupt_data(fault: Faulty, data: Dataset, signature: Signature) -> Dataset:
    """Flip a faulty client's labels, if that is the fault: class c of C becomes C − 1 − c."""
    if fault.kind != "label-flip":
        return data
    for field in _labels(signature):
        data = data.map(field.name, partial(_flip, field))
    return data


def corrupt_delta(fault: Faulty, delta: Array, task: Task, client: str, divisor: float) -> None:
    """Flip or add noise to `delta` in place. It is Δ over `divisor`, where a local rule normalizes it."""
    with np.errstate(over="ignore"):
        if fault.kind == "sign-flip":
            delta *= -fault.scale
        elif fault.kind == "noise":
            delta += generator(task.seed, "noise", task.round, client).normal(
                0, fault.scale / divisor, len(delta)
            )


def _flip(field: Field, labels: Array) -> Array:
    return np.where(labels == field.ignored, labels, (field.high or 0) - labels)


def _labels(signature: Signature) -> list[Field]:
    return [field for field in signature if field.target and field.high is not None]
