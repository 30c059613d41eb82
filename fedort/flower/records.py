"""Conversions between Flower's records and NumPy arrays."""

from collections.abc import Mapping

import flwr.app
import numpy as np
from flwr.app import ArrayRecord

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.lazy import to_numpy

Arrays = dict[str, Array]


def to_record(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: flwr.app.Array(np.asarray(array)) for name, array in arrays.items()})


def to_arrays(named: object) -> Arrays:
    """NumPy arrays from an ArrayRecord, a PyTorch state_dict or a dict of arrays, in the same order."""
    if not isinstance(named, Mapping):
        raise InputError(f"expected an ArrayRecord or a state_dict, not {type(named).__name__}")
    return {name: to_numpy(a.numpy() if isinstance(a, flwr.app.Array) else a) for name, a in named.items()}
