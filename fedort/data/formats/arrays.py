"""Examples that are arrays already: .npz, .npy and IDX files, built-in data, and arrays from Python."""

import math
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, suggestion
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset, Stream
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.tables.frames import as_text, from_columns
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.lazy import Lazy, to_numpy
from fedort.data.schema.conform import array_key, conform, names_for
from fedort.data.schema.labels import Labels, class_count, number_of

ANY_TARGET = Field("target", "int64", (), target=True)


class ArrayExamples(Examples):
    """Examples in named arrays. With `grey`, `x` holds greyscale pictures, which may be reshaped to fit."""

    def __init__(self, arrays: Mapping[str, Any], source: str, form: str, grey: bool = False) -> None:
        self._arrays, self.source, self.form, self._grey = arrays, source, form, grey

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        if schema.window:
            raise InputError(f"{self.source}: data.window cuts a table's rows, and these are {self.form}")
        if self._is_table(schema, signature):
            return TableExamples(from_columns(self._arrays, self.source)).gather(schema, signature)
        arrays = {}
        for field in signature:
            stated = [name for name in schema.target or () if field.target and name in self._arrays]
            alone = len(stated) == 1 == sum(other.target for other in signature)
            key = field.name if alone else array_key(field, signature, self._arrays, self.source)
            values = self._arrays[stated[0] if alone else key]
            if isinstance(values, np.memmap) and values.ndim and values.size:
                values = Lazy(len(values), values.__getitem__)
            if class_count(field) and (labels := as_labels(values, f"{self.source}: array {key}")):
                values = to_numpy(values)
                if not are_class_numbers(values, schema):
                    values = labels.relabelled(schema.relabel).numbered(schema.classes, field)
            elif self._grey and not field.target:
                fit = partial(_fit_grey, field=field, unit=schema.scale is None and field.dtype == "float32")
                values = values.then(fit) if isinstance(values, Lazy) else fit(values)
            arrays[key] = values
        return conform(arrays, signature, self.source, raw_input(schema, signature))

    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        signature = signature or (ANY_TARGET,)
        targets = [field for field in signature if field.target]
        names = [*(schema.target or ()), *names_for(targets[0], signature)] if len(targets) == 1 else []
        key = next((name for name in names if name in self._arrays), None)
        labels = as_labels(self._arrays[key], f"{self.source}: array {key}") if key else None
        return labels and labels.relabelled(schema.relabel)

    def peek(self, schema: Schema) -> tuple[tuple[int, ...], Array] | None:
        x = next((name for name in (*(schema.features or ()), "x") if name in self._arrays), None)
        y = next((name for name in (*(schema.target or ()), "target", "y") if name in self._arrays), None)
        if not (x and y) or len(schema.features or "x") > 1:
            return None
        with suppress(ValueError, TypeError):  # gathering says what is wrong
            inputs = self._arrays[x]
            first = inputs.fetch(np.zeros(1, int)) if isinstance(inputs, Lazy) else to_numpy(inputs[:1])
            return first.shape[1:] or (1,), to_numpy(self._arrays[y])
        return None

    def count(self, schema: Schema) -> int:
        return max((len(array) for array in self._rowed().values()), default=0)

    def column(self, name: str, schema: Schema) -> Labels:
        if name not in self._arrays:
            raise InputError(f"{self.source}: no array named {name}; {suggestion(name, self._arrays)}")
        labels = as_labels(self._arrays[name], f"{self.source}: array {name}")
        if labels is None:
            raise InputError(f"{self.source}: array {name} must hold one value for each example")
        return labels

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        count = self.count(schema)
        arrays = {name: array for name, array in self._rowed().items() if len(array) == count}
        streamed = "npy" in self.form
        for path, rows in shares.items():
            if streamed:
                path.mkdir()
                for name, array in arrays.items():
                    _save_npy(path / f"{name}.npy", array, rows)
                continue
            parts = {name: a.fetch(rows) if isinstance(a, Lazy) else a[rows] for name, a in arrays.items()}
            if self._grey and schema.scale is None:
                parts["x"] = _unit(parts["x"])
            # Not with savez, which would take an array called `file` for its own argument.
            with zipfile.ZipFile(f"{path}.npz", "w") as archive:
                for name, part in parts.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, part)

    def _is_table(self, schema: Schema, signature: Signature) -> bool:
        """Whether the arrays go by the schema's column names, and not by the model's names."""
        names = (*(schema.features or ()), *(schema.target or ()))
        usual = any(name in self._arrays for name in names_for(signature[0], signature))
        return bool(schema.features) and not usual and any(name in self._arrays for name in names)

    def _rowed(self) -> dict[str, Any]:
        return {name: a for name, a in self._arrays.items() if isinstance(a, Lazy) or np.ndim(a)}


def as_labels(values: Any, place: str) -> Labels | None:
    """An array as a column of labels, or None unless it has one value for each example."""
    try:
        first = values.fetch(np.zeros(1, int)) if isinstance(values, Lazy) else to_numpy(values)
    except ValueError:
        return None
    if not first.ndim or not first.size or first.size != len(first):
        return None
    array = to_numpy(values).ravel()

    def error(row: int, cause: str) -> InputError:
        return InputError(f"{place}: row {row}: {cause}")

    if array.dtype.kind in "biuf":
        distinct, codes = np.unique(array, return_inverse=True)
        return Labels([as_text(value) for value in distinct.tolist()], codes, error)
    return Labels.of(map(as_text, array.tolist()), error)


def are_class_numbers(labels: Array, schema: Schema) -> bool:
    """Whether labels are class indices already: they are numbers, and no class is named by a number."""
    is_named = schema.relabel or any(number_of(name) is not None for name in schema.classes or ())
    return labels.dtype.kind in "biuf" and not is_named


def _fit_grey(pixels: Array, field: Field, unit: bool) -> Array:
    if math.prod(size or 0 for size in field.shape) == pixels[0].size:
        pixels = pixels.reshape(-1, *filter(None, field.shape))
    return _unit(pixels) if unit else pixels


def _unit(pixels: Array) -> Array:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def _save_npy(path: Path, array: Lazy, rows: Array) -> None:
    with path.open("wb") as file:
        for chunk in Dataset({}, "", Stream(lambda some: {"": array.fetch(some)}, rows)).chunks():
            part = chunk.arrays[""]
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(part) | {
                    "shape": (len(rows), *part.shape[1:])
                }
                np.lib.format.write_array_header_1_0(file, header)
            part.tofile(file)
