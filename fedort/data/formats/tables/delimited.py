"""Reads CSV, TSV and space-separated files, gzipped or not, as spreadsheets and scripts save them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from fedort.config.settings import DETECTED, TextFormat
from fedort.core.encodings import detect_encoding, is_garbled
from fedort.core.errors import InputError
from fedort.data.formats.tables import dialect
from fedort.data.formats.tables.header import find_header
from fedort.data.formats.tables.table import MAX_COLUMNS, FormatError, key_named
from fedort.data.formats.tables.text_table import Builder, Ragged, TextTable
from fedort.data.formats.unpacking import open_unpacked
from fedort.data.numerals import SEPARATOR

MAX_LINE = 2**24
_SAMPLE_LINES = 100
_CHUNK = 2**18  # characters at a time
_LEAST_ROWS = 16  # in a chunk of a wide table, or each cell would be a string of its own
_LARGE = 2**20  # bytes, beyond which only the start of a file is examined, if the rest bears that out

Records = Callable[[Iterable[str], str], Iterator[list[str]]]


def read_columns(path: Path, stated: TextFormat = DETECTED, as_text: bool = False) -> TextTable:
    """Read a text table. Whatever `stated` leaves unset is detected from the file.

    A long table's numbers are parsed as they come, unless it is read `as_text`.
    """
    with open_unpacked(path) as content:
        try:
            encoding = stated.encoding or _encoding(content)
            text = io.TextIOWrapper(content, encoding, newline="")
            sample = _sample(path, text)
            is_one_column = stated.plain_text and re.fullmatch(r'"?\w+"?\s*', sample[0])  # of any text at all
            usual = "\t" if ".tsv" in path.name.lower() else ","
            separator = dialect.sniff(sample, stated.delimiter or (usual if is_one_column else None))
            parse = partial(_parse, path, text, sample, separator, encoding, stated, as_text)
            if separator == "\t":  # TSV has no quoting, unless a cell holds a tab or a line break
                with suppress(Ragged):
                    return parse(dialect.plain_records)
            return parse(dialect.records)
        except UnicodeError:
            tried = stated.encoding or "UTF-8, UTF-16 or Windows-1252"
            raise FormatError(
                f"{path}: this is binary data, or text that is not in {tried}; save it as CSV in UTF-8, "
                f"or {'correct' if stated.encoding else 'set'} {key_named('encoding')}"
                + ', as in encoding = "gbk", "shift_jis" or "cp1251"'
                * (not stated.encoding)
            ) from None


def _encoding(content: BinaryIO) -> str:
    start = content.read(_LARGE)
    if len(start) == _LARGE:
        unicode = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        with suppress(UnicodeError):
            rest = iter(partial(content.read, _LARGE), b"")
            if all(SEPARATOR not in text for text in codecs.iterdecode(chain([start], rest), unicode)):
                return unicode
        content.seek(0)
        start = content.read()
    if is_garbled(start, encoding := detect_encoding(start)):
        raise UnicodeError
    return encoding


def _line(path: Path, text: io.TextIOBase) -> str:
    if SEPARATOR in (line := text.readline(MAX_LINE)):
        raise FormatError(f"{path}: this is binary data, not a text table")
    if len(line) == MAX_LINE:
        raise InputError(f"{path}: a line is longer than the limit of {MAX_LINE:,} characters")
    return "" if line == "\x1a" else line  # DOS's end-of-file mark


def _sample(path: Path, text: io.TextIOBase) -> list[str]:
    text.seek(0)
    sample: list[str] = []
    while (
        len(sample) < _SAMPLE_LINES and sum(map(len, sample)) < MAX_LINE // 8 and (line := _line(path, text))
    ):
        if max(map(line.count, dialect.SEPARATORS)) > MAX_COLUMNS:
            raise InputError(f"{path}: a line has more than the limit of {MAX_COLUMNS:,} columns")
        sample.append(line if sample else line.removeprefix("\ufeff"))  # a stated codec may leave the BOM
    if sample and sample[0].startswith("ï»¿"):  # UTF-8's BOM, in a file that is not valid UTF-8
        raise UnicodeError
    return sample or [""]


def _parse(
    path: Path,
    text: io.TextIOBase,
    sample: list[str],
    separator: str,
    encoding: str,
    stated: TextFormat,
    as_text: bool,
    records: Records,
) -> TextTable:
    text.seek(0)
    lines = iter(partial(_line, path, text), "")
    rows = dialect.sample(sample, separator)
    try:
        if not any(rows):  # the parser may say why
            list(records(sample, separator))
        header = find_header(str(path), rows, stated)
        if len(header.names) > MAX_COLUMNS:
            raise InputError(f"{path}: a line has more than the limit of {MAX_COLUMNS:,} columns")
    except csv.Error as error:
        raise _malformed(path, 1, error) from None
    builder, size = Builder(str(path), header, separator), max(_CHUNK, _LEAST_ROWS * len(sample[-1]))
    try:
        first = records(chain(sample[:1], islice(lines, 1, None)), separator)
        builder.add_rows(islice(first, header.above, header.above + 2))
        while chunk := text.read(size):
            chunk = (chunk + next(lines, "")).removesuffix("\x1a")
            if SEPARATOR in chunk:
                raise FormatError(f"{path}: this is binary data, not a text table")
            numeric = None if as_text or separator == dialect.SPACE else builder.numeric(stated.decimal)
            split = numeric and dialect.split_numbers(chunk, separator, *numeric)
            if split := split or dialect.split_columns(chunk, separator, builder.width):
                builder.add_blocks(*split)
            else:
                builder.add_rows(
                    _rows_from(io.StringIO(chunk, newline="").readlines(), lines, records, separator)
                )
    except csv.Error as error:
        raise _malformed(path, builder.last_row + 1, error) from None
    form = f"text in {encoding}, separated by {dialect.SEPARATORS.get(separator, 'spaces')}"
    return builder.table(form, stated, partial(read_columns, path, stated, as_text=True))


def _rows_from(own: list[str], later: Iterator[str], records: Records, separator: str) -> Iterator[list[str]]:
    """The rows that begin in these lines. The last may go on in later ones."""
    own.reverse()
    rows = records(chain((own.pop() for _ in range(len(own))), later), separator)
    while own:
        yield next(rows)


def _malformed(path: Path, row: int, error: csv.Error) -> InputError:
    cause = "a quote is left open, or text follows a closing quote"
    if "limit" in str(error):
        cause = f"a quote is left open, or a cell is over {csv.field_size_limit():,} characters long"
    return InputError(f"{path}: row {row}: {cause}")
