"""Cuts a table that is a time series into windows."""

import warnings
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Window
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.formats.tables.table import Table
from fedort.data.names import normalise, quoted
from fedort.data.numerals import is_number
from fedort.data.partition.schemes import group

MAX_ROWS = 2**26  # in all the windows together


def cut(table: Table, window: Window, with_targets: bool) -> tuple[Array, Array]:
    """The rows of each window and of its targets, in the order of time."""
    times = _times(table, window.time) if window.time else None
    names = table.text(window.series) if window.series and window.series in table else [""] * len(table)
    owners = np.unique(list(map(normalise, names)), return_inverse=True)[1]
    ahead = np.arange(window.steps * with_targets) + window.length - 1 + window.horizon
    span = int(ahead.max(initial=window.length - 1)) + 1
    if len(table) // window.stride * span > MAX_ROWS:
        raise InputError(
            f"{table.source}: its windows would hold over {MAX_ROWS:,} rows; raise data.window.stride"
        )
    spans, moments = [np.empty((0, span), np.intp)], [np.empty(0)]
    for rows in group(owners, np.arange(len(table))):
        if times is not None:
            rows = rows[np.argsort(times[rows], kind="stable")]
            _refuse_repeats(table, str(window.time), rows, times[rows])
        starts = np.arange(0, len(rows) - span + 1, window.stride)
        spans.append(rows[starts[:, None] + np.arange(span)])
        moments.append(starts / len(rows) if times is None else times[spans[-1][:, -1]])
    if not len(ordered := np.concatenate(spans)[np.argsort(np.concatenate(moments), kind="stable")]):
        raise InputError(
            f"{table.source}: no series has the {span} rows that one of data.window's examples takes"
        )
    return ordered[:, : window.length], ordered[:, ahead]


def rows_ahead(table: Table, window: Window) -> dict[int, int]:
    """For the last row of each window, the first that it predicts, if the table has that."""
    with suppress(InputError):  # no series is long enough
        inputs, targets = cut(table, replace(window, steps=1), with_targets=True)
        return dict(zip(inputs[:, -1].tolist(), targets[:, 0].tolist(), strict=True))
    return {}


def _times(table: Table, name: str) -> Array:
    if all(map(is_number, table.first(name, 1))):
        return table.numbers(name)
    times = np.empty(len(table))
    with warnings.catch_warnings(action="ignore"):  # NumPy applies a time zone, and warns that it keeps none
        for row, cell in enumerate(table.text(name)):
            try:
                if np.isnat(time := np.datetime64(cell, "us")):
                    raise ValueError
            except ValueError:
                way = "write it as 2024-03-01 14:30, or unset data.window.time if the rows are in order"
                raise table.error(row, name, f"{quoted(cell)} is not a time; {way}") from None
            times[row] = time.astype(np.int64)
    return times


def _refuse_repeats(table: Table, name: str, rows: Array, times: Array) -> None:
    """A few repeats come from clocks that are set back. Many mean that series are mixed."""
    if 10 * len(repeats := np.flatnonzero(np.diff(times) == 0)) > len(rows):
        cause = (
            "many times come twice; if the table holds several series, name their column in "
            "data.window.series"
        )
        raise table.error(int(rows[repeats[0] + 1]), name, cause)
