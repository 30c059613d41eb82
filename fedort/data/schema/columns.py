"""What a table's columns hold: numbers, categories, pictures, or an id or free text."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data import numerals
from fedort.data.formats.pictures import has_picture_suffix
from fedort.data.formats.tables.table import Table
from fedort.data.names import normalise, tidy
from fedort.data.schema.labels import Labels, in_order, is_missing, key_of, number_of

Kind = Literal["numbers", "lists", "categories", "pictures", "numeric id", "text"]

MAX_CATEGORIES = 100
FEW_LABELS = 20  # beyond which whole numbers are more likely a quantity than classes
_SAMPLE = 1000  # rows
_ID = re.compile(
    r"(?i:(^|[\s_.-])(id|uid|uuid|mrn|index|no|nr)\.?$|^(id|row)[\s_.-])|[a-z](Id|ID)$|^RowNumber$"
)


def column_labels(table: Table, name: str) -> Labels:
    return Labels.of(table.text(name), lambda row, cause: table.error(row, name, cause))


def categories_of(table: Table, name: str, schema: Schema) -> Sequence[object]:
    """A column's categories, if it has any. Where unseen ones become "other", that is among them."""
    heading = table.heading(name)
    column = next((c for c in schema.categories or () if c in table and table.heading(c) == heading), None)
    return () if column is None else _options(column, schema)


def one_hot_names(name: str, schema: Schema) -> list[str]:
    """The names of the values that a column gives."""
    column = next((c for c in schema.categories or () if normalise(c) == normalise(name)), None)
    return [name] if column is None else [f"{name} = {option}" for option in _options(column, schema)]


def _options(column: str, schema: Schema) -> Sequence[object]:
    options = (schema.categories or {})[column]
    return (
        (*options, "other") if schema.unseen == "other" and "other" not in map(key_of, options) else options
    )


def kind_of(tables: Sequence[Table], name: str) -> Kind:
    """What a column holds, to judge by its first rows in these tables."""
    if tables[0].holds_lists(name):
        return "lists"
    each = max(_SAMPLE // len(tables), 8)
    cells = [cell for table in tables for cell in table.first(name, each)]
    if numerals.parse_plain(numerals.SEPARATOR.join(cells), ".") is None:
        cells = [cell for cell in cells if not is_missing(cell)]
        cells = (
            cells or [cell for table in tables for cell in table.text(name) if not is_missing(cell)][:_SAMPLE]
        )
        words = [cell for cell in cells if number_of(cell) is None]
        if words and all(map(has_picture_suffix, words)):
            return "pictures"
        distinct = len(set(map(key_of, cells)))
        # A few words among numbers are mistakes, unless the numbers are few too, as in 2, 3, 4 and "5 or
        # more".
        if len(words) > len(cells) / 2 or (len(words) > max(len(cells) / 10, 2) and distinct <= FEW_LABELS):
            is_text = distinct > MAX_CATEGORIES or (distinct > 0.8 * len(cells) and len(cells) > 5)
            return "text" if is_text else "categories"
    return "numeric id" if _is_id(name, cells) else "numbers"


def _is_id(name: str, cells: Sequence[str]) -> bool:
    if not all(cell.isdecimal() and len(cell) < 40 for cell in cells):
        return False
    if _ID.search(name):
        return len(set(cells)) >= min(len(cells), FEW_LABELS)
    return len(cells) >= FEW_LABELS and list(map(int, cells)) in (
        list(range(at, at + len(cells))) for at in (0, 1)
    )


def find_categories(tables: Sequence[Table], name: str) -> tuple[str, ...]:
    """A column's values in order, each in its commonest spelling. Of very many, the commonest."""
    tally = Counter(cell for table in tables for cell in table.text(name) if not is_missing(cell))
    spellings: dict[str, str] = {}
    for cell in sorted(tally, key=lambda cell: (-tally[cell], cell)):
        spellings.setdefault(key_of(cell), tidy(cell))
    return tuple(in_order(list(spellings.values())[:MAX_CATEGORIES]))


def quantities(table: Table, name: str, schema: Schema) -> Array | None:
    """A target's values, if it clearly holds no labels. That spares comparing a million of them as text."""
    if schema.classes or schema.relabel or name not in table or table.holds_lists(name):
        return None
    first = [number_of(cell) for cell in set(table.first(name, _SAMPLE))]
    if sum(isinstance(number, float) for number in first) > FEW_LABELS:
        with suppress(InputError):
            return table.numbers(name, allow_empty=True)
    return None


def label_values(table: Table, name: str) -> set[str]:
    """A column's values, if they are few enough to be classes. Otherwise none."""
    cells = [] if table.holds_lists(name) else table.first(name, _SAMPLE)
    if len(distinct := set(cells)) > 2 * FEW_LABELS:
        return set()
    distinct = (
        distinct if len(cells) == len(table) or not cells else set(table.text(name))
    )  # it may be sorted
    values = {key_of(cell) for cell in distinct if not is_missing(cell)}
    is_few = 1 < len(values) <= min(FEW_LABELS, max(2, len(table) // 2))
    return values if is_few and not any(isinstance(number_of(value), float) for value in values) else set()
