"""Reads one sheet of an Excel or OpenDocument workbook, with calamine."""

import re
import zipfile
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fedort.config.settings import TextFormat
from fedort.core.errors import InputError, listing
from fedort.data.formats.tables.header import find_header
from fedort.data.formats.tables.table import FormatError, Table, key_named
from fedort.data.formats.tables.text_table import Builder
from fedort.data.formats.unpacking import check_expansion
from fedort.data.names import normalise, quoted

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
MAX_CELLS = 2**25
_SAMPLE_ROWS = 100
_FILLED = re.compile(rb' r="([A-Z]{1,3})(\d{1,7})"[^>/]*>')


def read_workbook(path: Path, stated: TextFormat) -> Table:
    """A sheet as a table. Formulas give the values that were saved with them."""
    import python_calamine as calamine

    try:
        _check_size(path)
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            sheet = _choose(path, book, stated.sheet)
            top = (sheet.start or (0, 0))[0]
            cells = [[]] * top + sheet.to_python()
    except (calamine.CalamineError, zipfile.BadZipFile, NotImplementedError) as error:
        cause = (
            "it has a password"
            if isinstance(error, calamine.PasswordError)
            else "it is damaged, or no workbook"
        )
        raise InputError(f"{path}: {cause}; save the sheet as .xlsx or CSV") from None
    mark = stated.decimal or "."
    rows = ([_text(cell, mark) for cell in row] for row in _without_footnotes(cells))
    header = find_header(str(path), sample := list(islice(rows, _SAMPLE_ROWS)), stated)
    builder = Builder(str(path), header)
    builder.add_rows(chain(sample[header.above :], rows))
    return builder.table(f"sheet {quoted(sheet.name)} of a workbook", replace(stated, decimal=mark))


def _choose(path: Path, book: Any, wanted: str | int | None) -> Any:
    """The sheet of that name or number, or else the only visible one that holds a table."""
    names = book.sheet_names
    if wanted is None:
        shown = [
            book.get_sheet_by_name(s.name)
            for s in book.sheets_metadata
            if str(s.visible).endswith(".Visible")
        ]
        tables = [sheet for sheet in shown if sheet.height > 1 and sheet.width > 1] or shown[:1]
        if len(tables) == 1:
            return tables[0]
        cause = f"{len(tables)} of its sheets hold tables"
    else:
        for known in map(normalise, names), map(str, range(1, len(names) + 1)):
            if normalise(str(wanted)) in (spellings := list(known)):
                return book.get_sheet_by_index(spellings.index(normalise(str(wanted))))
        cause = f"it has no sheet {wanted}"
    raise FormatError(
        f"{path}: {cause}; set {key_named('sheet')} to one of {listing(map(quoted, names), 16)}"
    )


def _text(cell: object, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    return str(cell).replace("\0", "")


def _without_footnotes(rows: list[list[object]]) -> list[list[object]]:
    """The rows up to any last ones that stand apart and hold one piece of text each."""
    end = len(rows)
    for at in range(len(rows) - 1, 0, -1):
        filled = [cell for cell in rows[at] if cell != ""]
        if len(filled) > 1 or (filled and not isinstance(filled[0], str)):
            return rows[:end]
        end = end if filled else at
    return rows


def _check_size(path: Path) -> None:
    """Refuse a bomb, and a sheet with one far cell, since calamine makes room for every cell up to it."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            columns, last, tail = set[bytes](), 0, b""
            with archive.open(name) as member:
                while chunk := member.read(2**20):
                    # An empty cell with a style takes no room, and ends in "/>".
                    for column, row in _FILLED.findall(tail + chunk):
                        columns.add(column)
                        last = max(last, int(row))
                    tail = chunk[-256:]
            width = max((sum((c - 64) * 26**at for at, c in enumerate(x[::-1])) for x in columns), default=0)
            if width * last > MAX_CELLS:
                raise InputError(
                    f"{path}: a sheet spans {last:,} rows of {width:,} columns, and the limit is "
                    f"{MAX_CELLS:,} "
                    "cells; remove any stray cell, or save the sheet as CSV"
                )
