"""Detects a text table's separator, and splits its lines into cells.

The standard library's C reader does the parsing. Its `csv.Sniffer` is not used: it finds no header below a
title, and takes decimal commas for separators.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, repeat

import numpy as np

from fedort.core.arrays import Array
from fedort.data.formats.tables.header import Rows, extent, first_spanning
from fedort.data.numerals import SEPARATOR, as_json, is_number, parse_json

Block = str | Array  # some of a column's cells: joined, or as numbers

# A tie goes to the earlier, since commas also appear inside numbers and text.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
SPACE = " "  # any run of spaces and tabs
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')
_SIMPLY_QUOTED = re.compile(r'(?:"[^"\0]*+"\0|[^"\0]*+\0)*+')


def records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Parse lines into rows. This is strict, or a quote left open would silently swallow later rows."""
    if separator == SPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    else:
        padding = re.compile(rf'" +(?=[{separator}\r\n]|$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def plain_records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Parse lines that are each a row, as in TSV. A quote is text, unless a pair encloses a whole cell."""
    for row in csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE):
        yield [
            whole[1].replace('""', '"') if '"' in c and (whole := _QUOTED.fullmatch(c)) else c for c in row
        ]


def split_columns(text: str, separator: str, width: int) -> tuple[list[Block], int] | None:
    """The quick path: each column's cells joined, and the number of rows.

    None unless the lines are regular.
    """
    text = (text.replace("\r\n", "\n") if "\r" in text else text).removesuffix("\n")
    lines = text.split("\n")
    if "\r" in text or set(map(str.count, lines, repeat(separator))) != {width - 1}:
        return None
    if max(map(len, lines)) > csv.field_size_limit() or (separator == SPACE and "\t" in text):
        return None
    cells = separator.join(lines).split(separator)
    if not all(map(str.strip, cells[::width], repeat(' \t"'))):  # the whole row may be blank
        return None
    blocks = [SEPARATOR.join(cells[at::width]) for at in range(width)]
    if (separator == SPACE and "" in cells) or (unquoted := _unquoted(blocks)) is None:
        return None
    return list(unquoted), len(lines)


def split_numbers(text: str, separator: str, numeric: Array, mark: str) -> tuple[list[Block], int] | None:
    """The quickest path: like `split_columns`, but it parses these columns without cutting them out."""
    text = text.replace("\r\n", "\n") if "\r" in text else text
    raw, width = text.encode(errors="replace"), len(numeric)
    content = np.frombuffer(raw, np.uint8)
    listed = np.frombuffer(json := as_json(raw, f"{separator}\n", mark), np.uint8)
    ends = np.flatnonzero(listed == ord(","))
    is_end, rows = content[ends] == ord("\n"), len(ends) // width
    if "\r" in text or not (text.endswith("\n") and rows * width == len(ends)):
        return None
    if np.count_nonzero(is_end) != rows or not is_end[width - 1 :: width].all():
        return None
    # The other columns' cells are gathered, and blanked out together with their separators.
    cells = (np.flatnonzero(~numeric)[:, None] + np.arange(0, len(ends), width)).ravel()
    lasts = ends[cells]
    sizes = lasts - np.where(cells, ends[cells - 1], -1)
    edges = np.concatenate([[0], sizes.cumsum()])
    places = np.repeat(lasts + 1 - edges[1:], sizes) + np.arange(edges[-1])
    taken, listed[places] = content[places], ord(" ")
    taken[edges[1:] - 1] = ord(SEPARATOR)
    gathered = taken.tobytes()
    others = _unquoted(
        [gathered[start : end - 1].decode() for start, end in pairwise(edges[::rows].tolist())]
    )
    values = parse_json(json)
    if others is None or values is None or sizes.max(initial=0) > csv.field_size_limit():
        return None
    texts, numbers = iter(others), iter(_compact(values.reshape(rows, -1).T))
    return [next(numbers if flag else texts) for flag in numeric.tolist()], rows


def _unquoted(blocks: list[str]) -> list[str] | None:
    """The blocks without the quotes around their cells. None if a quote means more than that."""
    if not all(_SIMPLY_QUOTED.fullmatch(block + SEPARATOR) for block in blocks if '"' in block):
        return None
    return [block.replace('"', "") for block in blocks]


def _compact(values: Array) -> Array:
    """The values in no more memory than their text, which is short for small whole numbers."""
    if not (values[:, 0] % 1).any():
        with np.errstate(all="ignore"):
            narrow = values.astype(np.int16, order="C")
        if narrow.astype(float).tobytes() == values.tobytes():
            return narrow
    return values.copy()


def sniff(lines: Sequence[str], stated: str | None) -> str:
    """From a file's first lines, the separator, unless it is `stated`."""
    if stated or (
        hint := re.fullmatch(r'"?sep=([\t;|,])"?\s*', lines[0], re.IGNORECASE)
    ):  # as Excel reads it
        return stated or (hint and hint[1]) or ","
    samples = {separator: sample(lines, separator) for separator in SEPARATORS}
    best = max(samples, key=lambda separator: _fit(samples[separator]))
    return SPACE if _is_spaced(sample(lines, SPACE), samples[best], best) else best


def sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        rows.extend(records(lines, separator))
    except csv.Error:  # reading the whole file reports it, if this is the separator
        with suppress(csv.Error):
            rows = list(plain_records(lines, separator)) if separator == "\t" else rows
    return [[] if len(row) < 3 and row[:1] == ["sep="] else row for row in rows]


def _fit(rows: Rows) -> tuple[bool, int]:
    """Score a separator: whether it gives a header of words, and how many rows have the header's width."""
    header = rows[first_spanning(rows)] if rows else []
    if len(header) < 2:  # right only for one column of numbers, whose commas are then decimal marks
        cells = ["".join(row) for row in rows if extent(row)] or [""]
        is_one = not set(cells[0]) & set(SEPARATORS) and all(map(is_number, cells[1:]))
        return is_one, is_one * len(cells)
    worded = not all(is_number(cell) for cell in header if cell.strip())
    whole = not any(mark in cell for cell in header for mark in "\t;")
    # Without a header, decimal commas split a row into other pieces than numbers.
    fits = sum(extent(row) <= extent(header) <= len(row) for row in rows if extent(row) > 1)
    return whole and (worded or fits == sum(extent(row) > 1 for row in rows)), fits


def _is_spaced(spaced: Rows, otherwise: Rows, separator: str) -> bool:
    """Whether spaces give a regular table with numbers, which the best other separator does not."""
    rows = [row for row in spaced[first_spanning(spaced) :] if row]
    if len(rows) < 2 or len({len(row) for row in rows[1:]}) > 1 or len(rows[-1]) < 2:
        return False
    if not all(any(map(is_number, row)) for row in rows[1:]):
        return False
    others = [row for row in otherwise if extent(row)][-len(rows) :]
    if {len(row) for row in others} == {1}:
        return len(rows[0]) >= len(rows[-1]) or any(map(is_number, rows[0]))
    has_runs = len({len(row) for row in others}) > 1 and len(rows[0]) == len(rows[-1])
    is_aligned = all(len(parts := row[0].split()) > 2 and all(map(is_number, parts[:1])) for row in others)
    return separator == "\t" and (has_runs or is_aligned)
