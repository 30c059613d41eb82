"""Reads CSV and TSV files, gzipped or not, as spreadsheets and scripts save them."""

import csv
import io
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedort.config.settings import DETECTED, TextFormat
from fedort.core.arrays import Array
from fedort.core.encodings import detect_encoding
from fedort.core.errors import InputError
from fedort.data import numerals
from fedort.data.formats.tables import dialect
from fedort.data.formats.tables.table import Table
from fedort.data.formats.unpacking import open_unpacked
from fedort.data.names import quoted
from fedort.data.numerals import SEPARATOR

MAX_LINE = 2**24
MAX_COLUMNS = 200_000
_SAMPLE_LINES = 100
_BLOCK_ROWS, _BLOCK_CELLS = 256, 2**16  # larger blocks are slower: they leave the CPU's cache
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_ESCAPED = re.compile(r"'+[-=+@]")  # an apostrophe keeps a spreadsheet from running the cell as a formula


def read_columns(path: Path, stated: TextFormat = DETECTED) -> Table:
    """Read a text table. Whatever `stated` leaves unset is detected from the file."""
    with open_unpacked(path) as content:
        if content.read(4) in _WORKBOOKS:
            raise InputError(f"{path}: this is a workbook or an archive, not text; save the sheet as CSV")
        content.seek(0)
        try:
            encoding = stated.encoding or detect_encoding(content.read())
            content.seek(0)
            with io.TextIOWrapper(content, encoding, newline="") as text:
                return _parse(path, _lines(path, text), encoding, stated)
        except UnicodeError:
            tried = stated.encoding or "UTF-8, UTF-16 or Windows-1252"
            raise InputError(
                f"{path}: this is binary data, or text that is not in {tried}; save it as CSV in UTF-8, "
                f"or {'correct' if stated.encoding else 'set'} {_key('encoding')}"
            ) from None


def _key(name: str) -> str:
    return f"the experiment's {name} key (on a device, --{name})"


def escape(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula. `read_columns` undoes this."""
    return f"'{cell}" if _ESCAPED.match(f"'{cell}") and not numerals.is_number(cell) else cell


def _unescape(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if _ESCAPED.match(cell) else cell


def _lines(path: Path, text: io.TextIOBase) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if SEPARATOR in line:
            raise InputError(f"{path}: this is binary data, not a text table")
        if len(line) == MAX_LINE:
            raise InputError(f"{path}: a line is longer than the limit of {MAX_LINE:,} characters")
        if line != "\x1a":  # DOS's end-of-file mark
            yield line


def _parse(path: Path, lines: Iterator[str], encoding: str, stated: TextFormat) -> Table:
    sample: list[str] = []
    while len(sample) < _SAMPLE_LINES and sum(map(len, sample)) < MAX_LINE // 8 and (line := next(lines, "")):
        if max(map(line.count, dialect.SEPARATORS)) > MAX_COLUMNS:
            raise InputError(f"{path}: a line has more than the limit of {MAX_COLUMNS:,} columns")
        sample.append(line if sample else line.removeprefix("\ufeff"))  # a stated codec may leave the BOM
    if sample and sample[0].startswith("ï»¿"):  # UTF-8's BOM, in a file that is not valid UTF-8
        raise UnicodeError
    separator, above = dialect.sniff(sample or [""], stated.delimiter)
    rows = _numbered(path, dialect.records(chain(sample, lines), separator))
    filled = ((number, row) for number, row in islice(rows, above, None) if any(map(str.strip, row)))
    header_row, header = next(filled, (0, []))
    if not header:
        raise InputError(f"{path}: the file is empty")
    width = dialect.extent(header)

    columns: list[list[str]] = [[] for _ in range(width)]
    numbers = array("q")
    while block := list(islice(filled, max(16, min(_BLOCK_ROWS, _BLOCK_CELLS // width)))):
        for number, row in block:
            if len(row) != width and not dialect.extent(row) <= width <= len(row):
                cells = max(dialect.extent(row), min(len(row), width))
                hint = f"; put quotes around a cell that holds {separator!r}" if cells > width else ""
                hint += "; remove the code fence" * row[0].startswith("```")
                raise InputError(
                    f"{path}: row {number} has {cells} cell{'s' * (cells > 1)}, "
                    f"but the header in row {header_row} has {width}{hint}"
                )
            numbers.append(number)
        for column, part in zip(columns, zip(*(row for _, row in block), strict=False), strict=False):
            column.append(SEPARATOR.join(part))
    if numbers and _is_total(columns[0]):
        raise InputError(f"{path}: row {numbers[-1]} looks like a total, and not like an example; remove it")
    header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    names = [_unescape(cell) for cell in header[:width]]
    separators = dialect.SEPARATORS[separator]
    form = f"text in {encoding}, separated by {separators}, with its header in row {header_row}"
    return _Delimited(str(path), names, form, header_row, columns, numbers, stated=stated)


def _is_total(first_column: list[str]) -> bool:
    """Whether the last row is a spreadsheet's summary. Its numbers would otherwise pass for data."""
    last = first_column[-1].rpartition(SEPARATOR)[2].strip()
    return bool(_TOTAL.fullmatch(last)) and sum(block.count(last) for block in first_column) == 1


def _numbered(path: Path, rows: Iterator[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Number the rows as a spreadsheet does, and turn the parser's errors into InputError."""
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            yield number, row
    except csv.Error as error:
        cause = "a quote is left open, or text follows a closing quote"
        if "limit" in str(error):
            cause = f"a quote is left open, or a cell is over {csv.field_size_limit():,} characters long"
        raise InputError(f"{path}: row {number + 1}: {cause}") from None


@dataclass(eq=False, repr=False)
class _Delimited(Table):
    """A text table.

    Cells are joined into a few long strings, so it takes about as much memory as its file.
    """

    _header_row: int
    _columns: list[list[str]]
    _row_numbers: "array[int]"

    def __len__(self) -> int:
        return len(self._row_numbers)

    def row_number(self, row: int) -> int:
        return self._row_numbers[row]

    def _text(self, at: int) -> list[str]:
        cells: list[str] = []
        for block in self._columns[at]:
            cells += map(_unescape if "'" in block else str.strip, block.split(SEPARATOR))
        return cells

    def _numbers(self, at: int) -> Array:
        mark = self._decimal_mark(at)
        values, done = np.empty(len(self)), 0
        for block in self._columns[at]:
            parsed = numerals.parse_plain(block, mark)
            if parsed is None:
                parsed = np.array([self._one(*cell, at, mark) for cell in enumerate(block.split("\0"), done)])
            values[done : done + len(parsed)] = parsed
            done += len(parsed)
        return values

    def _plain(self, at: int) -> list[str]:
        cells = self._text(at)
        if self.stated.decimal:  # the same key will say how to read the copy
            return cells
        with suppress(InputError):  # then it is a column of text
            mark = self._decimal_mark(at)
            if (
                not all(numerals.parse_plain(block, ".") is not None for block in self._columns[at])
                or mark == ","
            ):
                self._numbers(at)
                return [numerals.plain(cell, mark) for cell in cells]
        return cells

    def _one(self, row: int, cell: str, at: int, mark: str) -> float:
        value = numerals.parse(cell, mark)
        if value is None and numerals.is_number(cell):
            raise self._error(row, at, f"{quoted(cell)} is among numbers whose decimal mark is {mark!r}")
        if value is None:
            raise self._error(row, at, f"{quoted(cell.strip())} is not a number")
        return value

    def _decimal_mark(self, at: int) -> str:
        """The stated mark, or the one that the column's cells prove, or else the other columns' mark."""
        if self.stated.decimal:
            return self.stated.decimal
        blocks = self._columns[at]
        for mark in ".,":
            if numerals.proven_mark(blocks, mark):
                return mark
        if not any("." in block or "," in block for block in blocks):
            return "."
        if len(self._marks) == 1:
            return self._marks[0]
        for row, cell in enumerate(self._text(at)):
            if numerals.is_unclear(cell) and (self._marks or "," in cell):
                raise self._error(
                    row,
                    at,
                    f"{quoted(cell)} could hold a decimal mark or a thousands separator, and the file does "
                    "not show which; save it with decimal points and without thousands separators, "
                    f"or set {_key('decimal')}",
                )
        return "."

    @cached_property
    def _marks(self) -> list[str]:
        return [mark for mark in ".," if numerals.proven_mark(chain.from_iterable(self._columns), mark)]

    def _hint(self, name: str) -> str:
        if 2 * sum(map(numerals.is_number, self.headings)) >= max(1, len(self.headings)):
            return f"row {self._header_row} holds numbers, and the file needs a header that names its columns"
        if len(self.headings) == 1:
            return (
                f"the only column is {quoted(self.headings[0])}; "
                "separate columns with commas, semicolons or tabs"
            )
        return super()._hint(name)
