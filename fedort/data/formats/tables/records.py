"""Reads JSON Lines, and JSON that lists rows or holds columns."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedort.config.settings import TextFormat
from fedort.config.validation import flatten
from fedort.core.errors import InputError
from fedort.data.formats.tables.frames import Frame, from_columns
from fedort.data.formats.tables.table import MAX_COLUMNS, FormatError, key_named
from fedort.data.formats.unpacking import open_unpacked

MAX_BYTES = 2**30
_MAX_CELLS = 2**27  # rows that each have keys of their own would make a huge, empty table


def read_json(path: Path, stated: TextFormat) -> list[tuple[int, Any]]:
    """A file's JSON values, each with the number of its line. Python's NaN and Infinity are allowed."""
    with open_unpacked(path) as file:
        if file.seek(0, 2) > MAX_BYTES:
            raise InputError(
                f"{path}: JSON is read up to {MAX_BYTES // 2**30} GiB; save it as Parquet or .npz"
            )
        file.seek(0)
        content = file.read()
    try:
        text = content.decode(stated.encoding or json.detect_encoding(content))
        return list(_values(text.removeprefix("\ufeff").removesuffix("\x1a")))
    except UnicodeError:
        raise FormatError(
            f"{path}: this is not text in {stated.encoding or 'UTF-8'}; set {key_named('encoding')}"
        ) from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}: line {error.lineno}, character {error.colno}: not JSON: {error.msg}"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: its JSON is nested too deeply, or holds too long a number") from None


def _values(text: str) -> Iterator[tuple[int, Any]]:
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        value, at = decoder.raw_decode(text, start)
        yield line, value
        line += text.count("\n", start, at)


def as_table(path: Path, values: list[tuple[int, Any]]) -> Frame:
    """The table in a file's values: a row each, or one list of rows, or one object of columns."""
    only = values[0][1] if len(values) == 1 else None
    is_lines = not path.name.lower().removesuffix(".gz").endswith(".json")
    if (
        isinstance(only, dict)
        and only
        and not is_lines
        and all(isinstance(column, list) for column in only.values())
    ):
        return from_columns(only, str(path), "JSON columns")
    rows = list(enumerate(only, 1)) if isinstance(only, list) else values
    if not rows:
        raise InputError(f"{path}: the file is empty")
    return from_columns(_columns(path, rows), str(path), "JSON rows", [number for number, _ in rows])


def _columns(path: Path, rows: Iterable[tuple[int, Any]]) -> dict[str, list[Any]]:
    flat, names = [], dict[str, Any]()
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(
                f'{path}: row {number} is not an object with named values, such as {{"age": 40}}'
            )
        flat.append(flatten(row) if dict in map(type, row.values()) else row)
        names.update(flat[-1])
    if len(names) > MAX_COLUMNS or len(names) * len(flat) > _MAX_CELLS:
        raise InputError(
            f"{path}: its {len(flat):,} rows have {len(names):,} different keys, which is too many"
        )
    return {name: [row.get(name) for row in flat] for name in names}
