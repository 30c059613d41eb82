"""Conversions between Flower's records and NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import flwr.app
import numpy as np
from flwr.app import ArrayRecord

from fedort.core.arrays import Array
from fedort.core.errors import InputError

Arrays = dict[str, Array]


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: flwr.app.Array(np.asarray(array)) for name, array in arrays.items()})


def to_arrays(named: object) -> Arrays:
    """NumPy arrays from an ArrayRecord, a PyTorch state_dict or a dict of arrays, in the same order."""
    if not isinstance(named, Mapping):
        raise InputError(f"expected an ArrayRecord or a state_dict, not {type(named).__name__}")
    return {name: _to_array(value) for name, value in named.items()}


def _to_array(value: Any) -> Array:
    if isinstance(value, flwr.app.Array):
        return value.numpy()
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
