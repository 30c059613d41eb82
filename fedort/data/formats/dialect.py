"""Working out how a text table was saved: its encoding, its separator and where its header is."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedort.core.errors import InputError
from fedort.data.formats.numerals import is_number

# A tie goes to the earlier, since commas also appear inside numbers and text.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
ENCODINGS = {"utf-8": "UTF-8", "utf-8-sig": "UTF-8", "cp1252": "Windows-1252", "utf-32": "UTF-32"}
ENCODINGS |= dict.fromkeys(["utf-16", "utf-16-le", "utf-16-be"], "UTF-16")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def encodings(path: Path, start: bytes) -> list[str]:
    """The encodings to try, given a file's first bytes."""
    if start.startswith(_WORKBOOKS):
        raise InputError(f"{path}: this is a workbook or an archive, not text; save the sheet as CSV")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return [encoding]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return ["utf-8", "cp1252"]


def records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Strict, because a quote left open would otherwise swallow the rows after it in silence."""
    padding = re.compile(rf'" +(?=[{separator}\r\n]|$)')
    trimmed = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)


def extent(row: Sequence[str]) -> int:
    """How many cells a row has, without the empty ones at its end."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)


def sniff(lines: Sequence[str]) -> tuple[str, int]:
    """From a file's first lines, the separator and the number of rows above the header."""
    if stated := re.fullmatch(r'"?sep=([\t;|,])"?\s*', lines[0], re.IGNORECASE):  # Excel's hint
        return stated[1], 1 + _header(_sample(lines[1:], stated[1]))
    samples = {separator: _sample(lines, separator) for separator in SEPARATORS}
    best = max(SEPARATORS, key=lambda separator: _fit(samples[separator]))
    return best, _header(samples[best])


def _sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reading the whole file reports it, if this is the separator
        rows.extend(records(lines, separator))
    return rows


def _fit(rows: list[list[str]]) -> tuple[bool, int]:
    """Whether a separator gives a header of words, and how many rows it splits into that many cells."""
    header = rows[_header(rows)] if rows else []
    if len(header) < 2:  # right only for one column of numbers, whose commas are then decimal marks
        cells = ["".join(row) for row in rows if extent(row)] or [""]
        return not set(cells[0]) & set(SEPARATORS) and all(map(is_number, cells[1:])), 0
    worded = not all(is_number(cell) for cell in header if cell.strip())
    whole = not any(mark in cell for cell in header for mark in "\t;")
    return worded and whole, sum(extent(row) <= extent(header) <= len(row) for row in rows if extent(row) > 1)


def _header(rows: list[list[str]]) -> int:
    """The first row that spans the table. Titles and notes above it are narrower."""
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
