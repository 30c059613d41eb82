"""Detects a text table's separator and the row of its header.

The standard library's C reader does the parsing. Its `csv.Sniffer` is not used: it finds no header below a
title, and takes decimal commas for separators.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from fedort.data.numerals import is_number

# A tie goes to the earlier, since commas also appear inside numbers and text.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}


def records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Parse lines into rows. This is strict, or a quote left open would silently swallow later rows."""
    padding = re.compile(rf'" +(?=[{separator}\r\n]|$)')
    trimmed = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)


def extent(row: Sequence[str]) -> int:
    """How many cells a row has, without the empty ones at its end."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)


def sniff(lines: Sequence[str], stated: str | None) -> tuple[str, int]:
    """From a file's first lines, the separator (unless it is `stated`) and the rows above the header."""
    if hint := re.fullmatch(r'"?sep=([\t;|,])"?\s*', lines[0], re.IGNORECASE):  # as Excel reads it
        return stated or hint[1], 1 + _header(_sample(lines[1:], stated or hint[1]))
    samples = {separator: _sample(lines, separator) for separator in stated or SEPARATORS}
    best = max(samples, key=lambda separator: _fit(samples[separator]))
    return best, _header(samples[best])


def _sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reading the whole file reports it, if this is the separator
        rows.extend(records(lines, separator))
    return rows


def _fit(rows: list[list[str]]) -> tuple[bool, int]:
    """Score a separator: whether it gives a header of words, and how many rows have the header's width."""
    header = rows[_header(rows)] if rows else []
    if len(header) < 2:  # right only for one column of numbers, whose commas are then decimal marks
        cells = ["".join(row) for row in rows if extent(row)] or [""]
        return not set(cells[0]) & set(SEPARATORS) and all(map(is_number, cells[1:])), 0
    worded = not all(is_number(cell) for cell in header if cell.strip())
    whole = not any(mark in cell for cell in header for mark in "\t;")
    return worded and whole, sum(extent(row) <= extent(header) <= len(row) for row in rows if extent(row) > 1)


def _header(rows: list[list[str]]) -> int:
    """The header's index. It is the first row that spans the table, since titles and notes are narrower."""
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


def _count(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
