"""Tables whose columns have types: data frames and dicts of columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data import numerals
from fedort.data.formats.tables.table import Table
from fedort.data.lazy import to_numpy
from fedort.data.names import quoted

SEPARATE_TARGET = "(y)"  # the column for targets that were passed separately; it matches any data.target


@dataclass(eq=False, repr=False)
class Frame(Table):
    """A table of typed columns, each of which is fetched on demand."""

    _length: int
    _fetch: Callable[[int], Array]
    _row_numbers: Sequence[int] | None = None

    def __len__(self) -> int:
        return self._length

    def row_number(self, row: int) -> int:
        return self._row_numbers[row] if self._row_numbers else row

    def objects(self, name: str) -> list[Any]:
        return list(self._fetch(self._position(name)).tolist())

    def holds_lists(self, name: str) -> bool:
        return any(
            isinstance(cell, list | tuple | np.ndarray) for cell in self._fetch(self._position(name))[:1]
        )

    def _first(self, at: int, count: int) -> list[str]:
        return [as_text(cell) for cell in self._fetch(at)[:count].tolist()]

    def _text(self, at: int) -> list[str]:
        return [as_text(cell) for cell in self._fetch(at).tolist()]

    def _numbers(self, at: int) -> Array:
        column = self._fetch(at)
        if column.dtype.kind in "biuf":
            return column.astype(np.float64)
        if set(map(type, column)) <= {float, int, bool, type(None)}:
            with suppress(OverflowError):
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
            with suppress(OverflowError):
                return float(cell)
        text = as_text(cell)
        if (value := numerals.parse(text)) is None or ("," in text and numerals.is_unclear(text)):
            raise self._error(row, at, f"{quoted(text)} is not a number")
        return value


def as_text(cell: Any) -> str:
    """A cell as text. None and NaN give an empty string."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _nested(cell: Any) -> bool:
    return getattr(cell, "dtype", None) == np.dtype(object)


def is_frame(value: object) -> bool:
    """Whether a value is a pandas, Polars or Arrow frame, without importing any of them."""
    return hasattr(value, "columns") and any(hasattr(value, name) for name in ("iloc", "to_series", "column"))


def columns_of(frame: Any) -> list[tuple[object, Any]]:
    """A frame's (name, column) pairs."""
    if hasattr(frame, "iloc"):
        return list(frame.items())
    return [(name, frame[name]) for name in getattr(frame, "column_names", None) or frame.columns]


def from_columns(
    columns: Mapping[str, Any] | Sequence[tuple[object, Any]],
    source: str,
    form: str = "a table in memory",
    row_numbers: Sequence[int] | None = None,
) -> Frame:
    """Make a table from named columns."""
    pairs = list(columns.items() if isinstance(columns, Mapping) else columns)
    length = len(pairs[0][1]) if pairs else 0

    def fetch(at: int) -> Array:
        name, values = pairs[at]
        if len(values) != length:
            raise InputError(
                f"{source}: column {name} has {len(values)} rows, and {pairs[0][0]} has {length}"
            )
        column = np.fromiter(values, object, length) if isinstance(values, list) else to_numpy(values)
        return column[:, 0] if column.shape[1:] == (1,) else column

    return Frame(source, [name for name, _ in pairs], form, length, fetch, row_numbers)


def from_pair(x: Any, y: Any, source: str) -> Frame:
    """Make a table from a frame of features and separate targets, as scikit-learn has them."""
    targets = columns_of(y) if is_frame(y) else [(SEPARATE_TARGET, y)]
    return from_columns([*columns_of(x), *targets], source)
