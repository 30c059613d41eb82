"""Writes CSV files that a spreadsheet opens as they were meant."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from fedort.core.files import replacing

_FORMULA = re.compile(r"\s*(?![-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$)[=+\-@]")


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the file whole, or not at all. An apostrophe keeps text from being run as a formula."""

    def cells(row: Sequence[object]) -> list[object]:
        return [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]

    path.parent.mkdir(parents=True, exist_ok=True)
    text = io.StringIO()
    csv.writer(text).writerows(map(cells, chain([header], rows)))
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"  # Excel knows UTF-8 only by its mark
    with replacing(path) as file:
        file.write(text.getvalue().encode(encoding, errors="backslashreplace"))
