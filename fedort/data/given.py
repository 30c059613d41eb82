"""Data that a program passes beside the experiment: the clients' own, one set to split, or the test set."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedort.config.settings import DataSettings, Schema
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.formats.indexable import IndexableExamples
from fedort.data.partition.population import Population, from_sites, split
from fedort.data.partition.shares import Numbered
from fedort.data.sources import read

_A_CLIENT = "a pair (x, y), a dict of arrays, a data frame, a dataset or a path"


@dataclass(frozen=True)
class GivenData:
    """A simulation's training data: each client's by its id, or else one set that data.partition splits."""

    examples: Mapping[str, Examples] | Examples

    def population(
        self, settings: DataSettings, signature: Signature, seed: int, test: Examples | None
    ) -> Population:
        if isinstance(self.examples, Examples):
            return split(self.examples, settings, signature, seed, test)
        if settings.partition.kind != "iid":
            raise InputError("data.partition splits one data set, and here data has each client's; remove it")
        if settings.clients not in (None, count := len(self.examples)):
            raise InputError(
                f"data holds {count} clients, but data.clients is {settings.clients}; remove that"
            )
        return from_sites(dict(self.examples), settings, signature, test)


def read_training(data: Any, settings: DataSettings) -> GivenData:
    """Open a list or dict of clients' data, or one data set."""
    if not _holds_clients(data):
        return GivenData(_open(data, "data", settings))
    if not data:
        raise InputError("data is empty; give a list or a dict with each client's data")
    keys = list(data) if isinstance(data, Mapping) else range(len(data))
    ids = [str(key) for key in keys] if isinstance(data, Mapping) else list(Numbered(len(data)))
    if len(set(ids)) < len(ids) or not all(ids):
        raise InputError("data: its keys name the clients, so they must be distinct as text, and not empty")
    sites = {}
    for client, key in zip(ids, keys, strict=True):
        if isinstance(own := data[key], tuple) and own and _is_scalar(own[-1]):
            raise InputError(
                f"data[{key!r}] is one example, and data lists clients. To have examples split among the "
                "clients, pass them as one pair (x, y), or as a dataset"
            )
        sites[client] = _open(own, f"data[{key!r}]", settings)
    return GivenData(dict(sorted(sites.items())))


def read_given(source: Any, name: str, settings: DataSettings) -> Examples:
    """Open one data set, which messages call `name`."""
    if isinstance(source, tuple) and len(source) > 2 and all(map(_is_array, source)):
        raise InputError(f"{name} has {len(source)} arrays; give them as a dict, by the model's input names")
    if hasattr(source, "dataset") and not hasattr(source, "__getitem__"):
        raise InputError(
            f"{name} is a {type(source).__name__}, and fedort makes the batches; pass its .dataset"
        )
    if _is_array(source) or (not isinstance(source, os.PathLike) and not hasattr(source, "__getitem__")):
        what = "one array" if _is_array(source) else type(source).__name__
        raise InputError(f"{name} must be {_A_CLIENT}, not {what}")
    return read(source, "test" if name == "test" else "train", settings.root, name, settings.text_format)


class _FetchedOnce(IndexableExamples):
    """A dataset whose items are read into memory, since workers cannot reach an object of this process."""

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        data = super().gather(schema, signature)
        assert data.stream is not None
        some = data.select(slice(16))
        if some.digest() != some.digest():
            raise InputError(
                f"{self.source}: its items differ each time that they are read, and a simulation reads them "
                "once; pass the dataset without its random transforms"
            )
        return replace(data, stream=replace(data.stream, repeatable=True)).cached(math.inf)


def _open(source: Any, name: str, settings: DataSettings) -> Examples:
    # Workers reopen a streamed source by its path, which a mapped array does not come with.
    if isinstance(source, Mapping):
        source = {key: _unmapped(value) for key, value in source.items()}
    elif isinstance(source, tuple | list) and len(source) == 2:
        source = (tuple if isinstance(source, tuple) else list)(map(_unmapped, source))
    examples = read_given(source, name, settings)
    return _FetchedOnce(source, name) if isinstance(examples, IndexableExamples) else examples


def _holds_clients(data: Any) -> bool:
    """Whether this is a list or dict of data sets, and not one data set's arrays."""
    if isinstance(data, Mapping):
        return not (data and all(map(_is_column, data.values())))
    if not isinstance(data, tuple | list):
        return False
    return not (len(data) > 1 and _is_column(data[-1]) and not isinstance(data[0], tuple))


def _is_column(value: Any) -> bool:
    return _is_array(value) or (isinstance(value, list) and bool(value) and _is_scalar(value[0]))


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype")


def _is_scalar(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _unmapped(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.memmap) else value
