"""A table whose cells are text, as in a CSV file or a workbook, and how one is put together from rows."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np

from fedort.config.settings import TextFormat
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data import numerals
from fedort.data.formats.tables.dialect import Block
from fedort.data.formats.tables.header import Header, extent
from fedort.data.formats.tables.table import FormatError, Table, key_named
from fedort.data.names import quoted
from fedort.data.numerals import SEPARATOR

_BLOCK_ROWS, _BLOCK_CELLS = 256, 2**16  # larger blocks are slower: they leave the CPU's cache
_FEW = 8
_TEXT_ROWS = 4096  # the first rows, which stay text, and show which columns are numbers
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_ESCAPED = re.compile(r"'+[-=+@]")  # an apostrophe keeps a spreadsheet from running the cell as a formula
_IN_APOSTROPHES = re.compile(r"'[^']*'")  # as ARFF and SQL quote text


class Ragged(FormatError):
    """A row has more or fewer cells than the header."""


def escape(cell: str) -> str:
    """Escape a cell that a spreadsheet would run as a formula. Reading undoes this."""
    return f"'{cell}" if _ESCAPED.match(f"'{cell}") and not numerals.is_number(cell) else cell


def _unescape(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if _ESCAPED.match(cell) and not _IN_APOSTROPHES.fullmatch(cell) else cell


class Builder:
    """Collects the rows below a header. They are numbered as a spreadsheet shows them."""

    def __init__(self, source: str, header: Header, separator: str | None = None) -> None:
        self._source, self._header, self._separator = source, header, separator
        self.width, self.last_row = len(header.names), header.above
        self._columns: list[list[Block]] = [[] for _ in header.names]
        self._numeric: tuple[Array, str] | None = None
        self._numbers = array("q")

    def numeric(self, stated_mark: str | None) -> tuple[Array, str] | None:
        """Which columns have held only plain numbers, and their decimal mark, if most have and that is sure.

        A column of few values may hold labels, whose text will be wanted.
        """
        if len(self._numbers) < _TEXT_ROWS:
            return None
        if self._numeric is None:
            heads = [SEPARATOR.join(_texts(column)) for column in self._columns]
            marks = (
                [stated_mark] if stated_mark else [m for m in ".," if numerals.proven_mark(heads, m)] or ["."]
            )
            flags = [len(marks) == 1 and len(set(head.split(SEPARATOR))) > _FEW for head in heads]
            self._numeric = np.array(flags) & (marks[0] != self._separator), marks[0]
            self._demote(heads)
        else:
            self._demote([column[-1] for column in self._columns])
        return self._numeric if 2 * self._numeric[0].sum() > self.width else None

    def _demote(self, blocks: Sequence[Block]) -> None:
        """Keep as text, from here on, the columns whose block is not all numbers."""
        assert self._numeric
        flags, mark = self._numeric
        for at in np.flatnonzero(flags).tolist():
            if isinstance(block := blocks[at], str):
                flags[at] = numerals.parse_block(block, mark) is not None

    def add_blocks(self, blocks: Sequence[Block], rows: int) -> None:
        """Add rows that are given as each column's cells, joined."""
        for column, block in zip(self._columns, blocks, strict=True):
            column.append(block)
        self._numbers.frombytes((np.arange(rows, dtype=np.int64) + self.last_row + 1).tobytes())
        self.last_row += rows

    def add_rows(self, rows: Iterable[Sequence[str]]) -> None:
        filled = filter(self._take, rows)
        while block := list(islice(filled, max(16, min(_BLOCK_ROWS, _BLOCK_CELLS // self.width)))):
            for column, cells in zip(self._columns, zip(*block, strict=False), strict=False):
                column.append(SEPARATOR.join(cells))

    def table(
        self, form: str, stated: TextFormat, as_text: "Callable[[], TextTable] | None" = None
    ) -> "TextTable":
        header, numbers = self._header, self._numbers
        if numbers and _is_total(self._columns[0]):
            raise InputError(
                f"{self._source}: row {numbers[-1]} looks like a total, and not like an example; remove it"
            )
        form += f", with its header in row {header.row}" if header.row else ", with no header"
        names = [_unescape(name) for name in header.names]
        return TextTable(
            self._source,
            names,
            form,
            self._columns,
            numbers,
            self._numeric and self._numeric[1],
            as_text,
            stated=stated,
            is_numbered=header.is_numbered,
        )

    def _take(self, row: Sequence[str]) -> bool:
        self.last_row += 1
        if not any(map(str.strip, row)):
            return False
        if len(row) != (width := self.width) and not extent(row) <= width <= len(row):
            cells, at = max(extent(row), min(len(row), width)), self._header.row
            hint = f"; put quotes around a cell that holds {self._separator!r}" * bool(
                cells > width and self._separator
            )
            hint += "; remove the code fence" * row[0].startswith("```")
            raise Ragged(
                f"{self._source}: row {self.last_row} has {cells} cell{'s' * (cells > 1)}, "
                f"but {f'the header in row {at}' if at else 'the table'} has {width}{hint}"
            )
        self._numbers.append(self.last_row)
        return True


def _texts(blocks: Iterable[Block]) -> Iterator[str]:
    return (block for block in blocks if isinstance(block, str))


def _is_total(first_column: list[Block]) -> bool:
    """Whether the last row is a spreadsheet's summary. Its numbers would otherwise pass for data."""
    last = "".join(_texts(first_column[-1:])).rpartition(SEPARATOR)[2].strip()
    return bool(_TOTAL.fullmatch(last)) and sum(block.count(last) for block in _texts(first_column)) == 1


@dataclass(eq=False, repr=False)
class TextTable(Table):
    """A table whose cells are text.

    Cells are joined into a few long strings, so it takes about as much memory as its file. A long
    table's numbers may have been parsed already, with the decimal mark `_parsed_with`. If their text is
    wanted after all, the file is read again.
    """

    _columns: list[list[Block]]
    _row_numbers: "array[int]"
    _parsed_with: str | None
    _read_as_text: "Callable[[], TextTable] | None"

    def __len__(self) -> int:
        return len(self._row_numbers)

    def row_number(self, row: int) -> int:
        return self._row_numbers[row]

    def _blocks(self, at: int) -> list[str]:
        if self._read_as_text and len(list(_texts(self._columns[at]))) < len(self._columns[at]):
            if (again := self._read_as_text())._row_numbers != self._row_numbers:
                raise InputError(f"{self.source}: the file has changed while it was being read")
            self._columns, self._parsed_with = again._columns, None
            vars(self).pop("_marks", None)
        return list(_texts(self._columns[at]))

    def _text(self, at: int) -> list[str]:
        cells: list[str] = []
        for block in self._blocks(at):
            cells += map(_unescape if "'" in block else str.strip, block.split(SEPARATOR))
        return cells

    def _numbers(self, at: int) -> Array:
        if self._parsed_with and not self.stated.decimal and {*self._marks} - {self._parsed_with}:
            self._blocks(at)  # later rows have shown the other mark
        mark = self._decimal_mark(at)
        values, done = np.empty(len(self)), 0
        for block in self._columns[at]:
            if not isinstance(block, str):
                parsed: Array | None = block
            elif (parsed := numerals.parse_plain(block, mark)) is None:
                cells = block.split(SEPARATOR)
                known = {cell: numerals.parse(cell, mark) for cell in set(cells)}
                if None in known.values():
                    row = next(row for row, cell in enumerate(cells) if known[cell] is None)
                    raise self._not_a_number(done + row, cells[row], at, mark)
                parsed = np.array([known[cell] for cell in cells])
            assert parsed is not None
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
                not all(numerals.parse_plain(block, ".") is not None for block in self._blocks(at))
                or mark == ","
            ):
                self._numbers(at)
                return [numerals.plain(cell, mark) for cell in cells]
        return cells

    def _first(self, at: int, count: int) -> list[str]:
        blocks = _texts(self._columns[at]) if count <= _TEXT_ROWS else self._blocks(at)
        cells = (cell for block in blocks for cell in block.split(SEPARATOR))
        return [_unescape(cell) for cell in islice(cells, count)]

    def _not_a_number(self, row: int, cell: str, at: int, mark: str) -> InputError:
        if numerals.is_number(cell):
            return self._error(row, at, f"{quoted(cell)} is among numbers whose decimal mark is {mark!r}")
        return self._error(row, at, f"{quoted(cell.strip())} is not a number")

    def _decimal_mark(self, at: int) -> str:
        """The stated mark, or the one that the column's cells prove, or else the other columns' mark."""
        if self.stated.decimal:
            return self.stated.decimal
        blocks = list(_texts(self._columns[at]))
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
                    f"or set {key_named('decimal')}",
                )
        return "."

    @cached_property
    def _marks(self) -> list[str]:
        return [m for m in ".," if numerals.proven_mark(_texts(chain.from_iterable(self._columns)), m)]

    def _hint(self, name: str) -> str:
        if self.is_numbered:
            return (
                f"it has no header, so its columns are 1 to {len(self.header)}; name them in "
                f"{key_named('columns')}"
            )
        if len(self.headings) == 1:
            return (
                f"the only column is {quoted(self.headings[0])}; "
                "separate columns with commas, semicolons, tabs or spaces"
            )
        return super()._hint(name)
