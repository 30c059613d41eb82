"""Finds a table's header among its first rows, or that it has none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedort.config.settings import TextFormat
from fedort.core.errors import InputError
from fedort.data.formats.tables.table import USUAL_TARGETS, FormatError, key_named, loosen
from fedort.data.numerals import MISSING, is_number
from fedort.data.schema.labels import number_of

Rows = Sequence[Sequence[str]]

_RISING = 8  # numbers in rising order, from which a row is unlikely to be an example


@dataclass(frozen=True)
class Header:
    """A table's column names, and where its examples begin."""

    names: Sequence[str]
    above: int  # how many rows come before the examples
    row: int | None  # the header's number, if there is one
    is_numbered: bool = False  # whether the names are only the columns' places


def extent(row: Sequence[str]) -> int:
    """How many cells a row has, without the empty ones at its end."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)


def find_header(source: str, rows: Rows, stated: TextFormat) -> Header:
    """From a table's first rows, its header: as `stated`, and otherwise as they show it."""
    at, columns = first_spanning(rows), stated.columns
    if type(stated.header) is int:
        if not any(map(extent, rows[stated.header - 1 : stated.header])):
            raise FormatError(f"{source}: row {stated.header} is empty; correct {key_named('header')}")
        at = stated.header - 1
    if not any(map(extent, rows)):
        raise InputError(f"{source}: the file is empty")
    names = [rows[at][0].removeprefix("# "), *rows[at][1 : extent(rows[at])]]  # as numpy.savetxt writes it
    if columns and 2 * len({*map(loosen, columns)} & {*map(loosen, names)}) > len(columns):
        return Header(names, at + 1, at + 1)  # one site's file may have the header that the others lack
    if stated.header or (stated.header is None and not columns and not _is_example(rows[at], rows[at + 1 :])):
        _check_count(source, columns, len(names), len(names))
        return Header(columns or names, at + 1, at + 1)

    # A first example whose last cells are empty is narrower than the rest, as a title would be.
    while any(2 * _count(row) >= _count(rows[at]) > 2 or any(map(is_number, row)) for row in rows[:at]):
        at -= 1
    width = max(map(extent, rows[at:]))
    _check_count(source, columns, width, max(map(len, rows[at:])))
    return Header(columns or [str(number + 1) for number in range(width)], at, None, not columns)


def first_spanning(rows: Rows) -> int:
    """The index of the first row that spans the table. Titles and notes are narrower."""
    filled = [at for at, row in enumerate(rows) if extent(row)]
    if not filled:
        return 0
    extents = Counter(extent(rows[at]) for at in filled[len(filled) // 2 :])
    width = max(extents, key=lambda size: (extents[size], size))
    spanning = [at for at in filled if extent(rows[at]) >= width and 2 * _count(rows[at]) >= width]
    first = (spanning or filled)[0]
    if any(map(is_number, rows[first])):
        # The rows may be wider than their header. Choosing it all the same gives the clearer message.
        above = rows[first - 1] if first else []
        return first - (_count(above) > 1 and not any(map(is_number, above)))
    if len(spanning) > 1 and spanning[1] > first + 1 and not any(map(is_number, rows[spanning[1]])):
        # A title with separators in it: it stands apart, and has words where the rows have numbers.
        return spanning[1] if any(map(is_number, rows[filled[-1]])) else first
    return first


def _is_example(row: Sequence[str], below: Rows) -> bool:
    """Whether a row is like those below it: with numbers where they have numbers, or words that recur."""
    alike, cells = 0, [cell.strip() for cell in row[: extent(row)]]
    for at, cell in enumerate(cells):
        column = {other[at].strip() for other in below if at < len(other)}
        present = [other for other in column if other.lower() not in MISSING]
        if is_number(cell) or cell.lower() in MISSING:
            alike += bool(cell) and (cell in column or any(map(is_number, present)) or not below)
        elif cell in column:
            alike += 1
        elif (present and all(map(is_number, present))) or cell.lower() in USUAL_TARGETS:
            return False
    return 2 * alike >= sum(map(bool, cells)) + (not any(map(is_number, cells))) and not _counts_up(cells)


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether a row's numbers name columns, as pandas' 0, 1, 2 do, or years, or wavelengths."""
    numbers = [number for cell in cells if is_number(cell) and (number := number_of(cell)) is not None]
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) < 2 or min(steps) <= 0:
        return False
    is_counted = steps == {1} and (cells[0] in ("", "0") or (len(numbers) > 2 and numbers[0] > 1000))
    return is_counted or len(numbers) >= (4 if len(steps) == 1 else _RISING)


def _check_count(source: str, columns: Sequence[str] | None, least: int, most: int) -> None:
    if columns and not least <= len(columns) <= most:
        raise FormatError(
            f"{source}: it has {least} columns, and {key_named('columns')} names {len(columns)}"
        )


def _count(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
