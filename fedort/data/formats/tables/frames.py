"""Tables whose columns have types: data frames, Parquet files, and dicts of columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data import numerals
from fedort.data.formats.tables.table import Table
from fedort.data.lazy import to_numpy
from fedort.data.names import quoted

APART = "(y)"  # the column of targets that came without a name, and so stands for any


class Frame(Table):
    """A column is fetched only when it is asked for."""

    def __init__(
        self, source: str, headings: Sequence[object], form: str, length: int, fetch: Callable[[int], Array]
    ) -> None:
        super().__init__(source, [str(heading) for heading in headings], form)
        self._length, self._fetch = length, fetch

    def __len__(self) -> int:
        return self._length

    def _text(self, at: int) -> list[str]:
        return [as_text(cell) for cell in self._fetch(at).tolist()]

    def _numbers(self, at: int) -> Array:
        column = self._fetch(at)
        if column.dtype.kind in "biuf":
            return column.astype(np.float64)
        values = [self._number(row, at, cell) for row, cell in enumerate(column)]
        shape = np.shape(values[0]) if values else ()
        for row, value in enumerate(values):
            if getattr(value, "shape", ()) != shape:
                raise self._error(row, at, f"the cell has shape {np.shape(value)}, and the first has {shape}")
        return np.array(values, np.float64)

    def _number(self, row: int, at: int, cell: Any) -> float | Array:
        if isinstance(cell, list | tuple | np.ndarray):
            try:
                return np.array(
                    [self._number(row, at, c) for c in cell] if _nested(cell) else cell, np.float64
                )
            except (TypeError, ValueError):
                raise self._error(row, at, "the cell is a list, but not a regular one of numbers") from None
        if isinstance(cell, Real) and not isinstance(cell, np.timedelta64):
            return float(cell)
        text = as_text(cell)
        if (value := numerals.parse(text)) is None or ("," in text and numerals.is_unclear(text)):
            raise self._error(row, at, f"{quoted(text)} is not a number")
        return value


def as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _nested(cell: Any) -> bool:
    return getattr(cell, "dtype", None) == np.dtype(object)


def is_frame(value: object) -> bool:
    """Whether this is a frame of pandas, Polars or Arrow, none of which we import to find out."""
    return hasattr(value, "columns") and any(hasattr(value, name) for name in ("iloc", "to_series", "column"))


def columns_of(frame: Any) -> list[tuple[object, Any]]:
    if hasattr(frame, "iloc"):
        return list(frame.items())
    return [(name, frame[name]) for name in getattr(frame, "column_names", None) or frame.columns]


def from_columns(columns: Mapping[str, Any] | Sequence[tuple[object, Any]], source: str) -> Frame:
    pairs = list(columns.items() if isinstance(columns, Mapping) else columns)
    length = len(pairs[0][1]) if pairs else 0

    def fetch(at: int) -> Array:
        name, values = pairs[at]
        if len(values) != length:
            raise InputError(
                f"{source}: column {name} has {len(values)} rows, and {pairs[0][0]} has {length}"
            )
        return np.fromiter(values, object, length) if isinstance(values, list) else to_numpy(values)

    return Frame(source, [name for name, _ in pairs], "a table in memory", length, fetch)


def from_pair(x: Any, y: Any, source: str) -> Frame:
    """A frame of features with its targets apart, as scikit-learn has them."""
    if is_frame(y):
        return from_columns([*columns_of(x), *columns_of(y)], source)
    return from_columns([*columns_of(x), (APART, y)], source)
