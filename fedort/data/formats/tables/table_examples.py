"""Examples that are the rows of a table."""

import csv
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data import numerals
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.tables.delimited import escape
from fedort.data.formats.tables.frames import SEPARATE_TARGET
from fedort.data.formats.tables.parquet import split_parquet
from fedort.data.formats.tables.table import Table
from fedort.data.schema.conform import conform_array, first_fault
from fedort.data.schema.labels import Labels, class_count, is_missing


class TableExamples(Examples):
    """Examples from a table. `own_classes` has a dataset's names for the class numbers in a column."""

    def __init__(self, table: Table, own_classes: Mapping[str, list[str]] | None = None) -> None:
        self._own_classes = {table.heading(name): own for name, own in (own_classes or {}).items() if own}
        self.table, self.source, self.form = table, table.source, table.form
        self._kept: tuple[object, Array] = (None, np.empty(0))
        self._filled = 0

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        schema = self._own(schema)
        for key, wanted in (("target", any(field.target for field in signature)), ("features", True)):
            if wanted and not getattr(schema, key):
                raise InputError(
                    f"{self.source}: a table's columns are matched by name, and the experiment gives no "
                    f"data.{key}; set it there, or give the server a table as data.test"
                )
        self._filled = 0
        arrays = {
            field.name: self._array(field, columns, schema, field.name == raw_input(schema, signature))
            for key in ("features", "target")
            for field, columns in _share_out(schema, signature, key)
        }
        return Dataset(arrays, self.source)

    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        schema = self._own(schema)
        return self.column(schema.target[0], schema) if schema.target and len(schema.target) == 1 else None

    def count(self, schema: Schema) -> int:
        return len(self._rows(schema))

    def column(self, name: str, schema: Schema) -> Labels:
        return self._words(name).select(self._rows(schema))

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        kept = self._rows(schema)
        if "Parquet" in self.form:
            split_parquet(Path(self.source), {path: kept[rows] for path, rows in shares.items()})
            return
        headings, columns = zip(*self.table.cells(), strict=True)
        stated = self.table.stated  # kept, so that the experiment's keys suit the new files too
        encoding = stated.encoding or "utf-8-sig"  # Excel needs the BOM
        for path, rows in shares.items():
            with Path(f"{path}.csv").open("w", encoding=encoding, newline="") as file:
                writer = csv.writer(file, delimiter=stated.delimiter or ",")
                writer.writerow(map(escape, headings))
                writer.writerows([escape(column[row]) for column in columns] for row in kept[rows].tolist())

    def notes(self, schema: Schema, signature: Signature) -> list[str]:
        schema = self._own(schema)
        used = {self.table.heading(name) for name in self._used(schema)}
        unused = [heading for heading in self.table.headings if heading not in used]
        unused += [f"the unnamed column {number}" for number in self.table.unnamed]
        dropped = len(self.table) - len(self._rows(schema))
        notes = {
            f"columns not used: {listing(unused, 16)}": unused,
            f"rows dropped for a missing value: {dropped:,} of {len(self.table):,}": dropped,
            f"missing values filled in: {self._filled:,}": self._filled,
        }
        return [note for note, applies in notes.items() if applies]

    def _own(self, schema: Schema) -> Schema:
        """The schema with this table's target column, if the targets were passed separately."""
        return replace(schema, target=(SEPARATE_TARGET,)) if SEPARATE_TARGET in self.table else schema

    def _array(self, field: Field, columns: Sequence[str], schema: Schema, raw: bool) -> Array:
        rows = self._rows(schema)
        count = class_count(field)
        if count and len(columns) == 1 and (schema.classes or field.dtype == "int64"):
            own = self._own_classes.get(self.table.heading(columns[0]), [])
            numbered = (
                self.column(columns[0], schema).named(own, schema.classes).numbered(schema.classes, field)
            )
            return conform_array(numbered, field, f"{self.source}: column {columns[0]}")
        dtype = np.float64 if raw else field.dtype
        blocks = [self._block(name, field, schema, rows).astype(dtype, copy=False) for name in columns]
        if len(blocks) == 1 and blocks[0].ndim > 2:
            return conform_array(blocks[0], field, f"{self.source}: column {columns[0]}", raw=raw)
        values = np.concatenate([block.reshape(len(rows), -1) for block in blocks], axis=1)
        fixed, free = math.prod(size or 1 for size in field.shape), field.shape.count(None)
        if free > 1 or (values.shape[1] % fixed if free else values.shape[1] != fixed):
            key = "data.target" if field.target else "data.features or data.ignore"
            raise InputError(
                f"{self.source}: the model's {field.name} takes {fixed} values, and the columns give "
                f"{values.shape[1]} ({listing(columns)}); set {key}, or change the model"
            )
        return values.reshape(len(rows), *(size or -1 for size in field.shape))

    def _block(self, name: str, field: Field, schema: Schema, rows: Array) -> Array:
        """One column's values. NaN stands for those that preprocessing will replace with the mean."""
        fills = schema.missing not in ("refuse", "drop") and not field.target
        if options := self._categories(name, schema):
            words = self._words(name).select(rows)
            found = words.find(options, missing=-1 if fills else None)
            places = words.require(found, f"is not one of its data.categories: {listing(options, 16)}")
            self._filled += int((places < 0).sum())
            return np.where(
                places[:, None] < 0,
                np.nan if schema.missing == "mean" else 0,
                places[:, None] == np.arange(len(options)),
            )
        values = self._numbers(name, field, allow_empty=fills or schema.missing == "drop")
        values = values if len(rows) == len(values) else values[rows]
        empty = np.isnan(values)
        self._filled += int(empty.sum())
        values[empty] = 0 if isinstance(schema.missing, str) else schema.missing
        if fault := first_fault(values, field):
            raise self.table.error(rows[fault[0][0]], name, f"it has {values[fault[0]]:g}: {fault[1]}")
        if schema.missing == "mean":
            values[empty] = np.nan
        return values

    def _numbers(self, name: str, field: Field, allow_empty: bool) -> Array:
        self.table.heading(name)
        try:
            return self.table.numbers(name, allow_empty=allow_empty)
        except InputError as error:
            cells = self.table.text(name)
            words = [cell for cell in cells if numerals.parse(cell) is None and not numerals.is_number(cell)]
            if len(words) > len(cells) / 2:
                way = (
                    "name its values in data.classes"
                    if field.target
                    else "see data.categories and data.ignore"
                )
                raise InputError(f"{error}; for a column of text, {way}") from None
            if not (words or allow_empty) and any(map(is_missing, cells)):
                raise InputError(f"{error}; fill it in, or set data.missing") from None
            raise

    def _rows(self, schema: Schema) -> Array:
        """The rows that are examples: all of them, unless those with a missing value are dropped."""
        key = (schema.missing, schema.features, schema.target, schema.classes, schema.categories)
        if self._kept[0] != key:
            complete = np.ones(len(self.table), bool)
            for name in self._used(schema) if schema.missing == "drop" else ():
                if (options := self._categories(name, schema)) or name in (schema.target or ()):
                    words = self._words(name)
                    known = words.find(options or schema.classes or (), missing=-1)
                    complete &= np.array([at != -1 for at in known], bool)[words.codes]
                elif len(self.table):
                    values = self.table.numbers(name, allow_empty=True)
                    complete &= ~np.isnan(values).reshape(len(values), -1).any(axis=1)
            if not complete.any():
                cause = "every row has a missing value" if len(complete) else "the table has no rows"
                raise InputError(f"{self.source}: {cause}")
            self._kept = key, np.flatnonzero(complete)
        return self._kept[1]

    def _categories(self, name: str, schema: Schema) -> Sequence[object]:
        heading = self.table.heading(name)
        for column, options in (schema.categories or {}).items():
            if self.table.heading(column) == heading:
                return options
        return ()

    def _used(self, schema: Schema) -> tuple[str, ...]:
        return (*(schema.features or ()), *(schema.target or ()))

    def _words(self, name: str) -> Labels:
        return Labels.of(self.table.text(name), lambda row, cause: self.table.error(row, name, cause))


def _share_out(schema: Schema, signature: Signature, key: str) -> list[tuple[Field, Sequence[str]]]:
    """Assign the columns in `features` or `target`: a single field takes them all, and several one each."""
    fields, names = [field for field in signature if field.target == (key == "target")], getattr(schema, key)
    if len(fields) <= 1:
        return [(field, names) for field in fields]
    if len(names) != len(fields):
        raise InputError(
            f"data.{key} names {len(names)} columns, and the model needs one for each of "
            f"{listing(field.name for field in fields)}, in that order"
        )
    return [(field, [name]) for field, name in zip(fields, names, strict=True)]
