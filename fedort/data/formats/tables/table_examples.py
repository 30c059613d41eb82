"""Examples that are the rows of a table, or windows over them."""

import csv
import dataclasses
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data import numerals
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.pictures import has_picture_suffix
from fedort.data.formats.pixels import Pixels
from fedort.data.formats.tables import windows
from fedort.data.formats.tables.frames import SEPARATE_TARGET
from fedort.data.formats.tables.parquet import split_parquet
from fedort.data.formats.tables.table import Table
from fedort.data.formats.tables.text_table import escape
from fedort.data.lazy import Lazy
from fedort.data.names import quoted
from fedort.data.schema.columns import categories_of, column_labels, one_hot_names, quantities
from fedort.data.schema.conform import conform, conform_array, first_fault
from fedort.data.schema.labels import Labels, class_count, is_missing
from fedort.data.schema.problems import all_problems
from fedort.data.text.columns import with_text_columns
from fedort.data.text.rows import Tokenized, has_text, word_labels

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096  # when columns are laid side by side, so that the rows stay in the cache


class TableExamples(Examples):
    """Examples from a table.

    `own_classes` has a dataset's names for the class numbers in a column. Pictures' paths start from
    `folder`.
    """

    def __init__(
        self, table: Table, own_classes: Mapping[str, list[str]] | None = None, folder: Path = Path()
    ) -> None:
        self._own_classes = {table.heading(name): own for name, own in (own_classes or {}).items() if own}
        self.table, self.source, self.form, self._folder = table, table.source, table.form, folder
        self._kept: tuple[object, Array, Array, int] = (None, np.empty(0), np.empty(0), 0)
        self._targets: dict[str, Labels] = {}
        self._filled = 0
        self._unseen: dict[str, str] = {}
        self._text_notes: list[str] = []

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        schema = self._own(schema)
        if schema.tokenizer:
            return self._gather_text(with_text_columns(schema, signature, self.table), signature)
        for key, wanted in (("target", any(field.target for field in signature)), ("features", True)):
            if wanted and not getattr(schema, key):
                raise InputError(
                    f"{self.source}: a table's columns are matched by name, and the experiment gives no "
                    f"data.{key}; set it there, or give the server a table as data.test"
                )
        self._filled, self._unseen, raw = 0, {}, raw_input(schema, signature)
        with all_problems([self.table], schema, signature):
            arrays = {
                field: self._array(field, columns, schema, field.name == raw)
                for key in ("features", "target")
                for field, columns in _share_out(schema, signature, key)
            }
        pictures = {field.name: array for field, array in arrays.items() if isinstance(array, Lazy)}
        fields = tuple(field for field in signature if field.name in pictures)
        held = {field.name: array for field, array in arrays.items() if not isinstance(array, Lazy)}
        return Dataset(held, self.source, conform(pictures, fields, self.source, raw).stream)

    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        schema = self._own(schema)
        if not schema.target or len(schema.target) > 1:
            return None
        if schema.tokenizer and (
            self.table.holds_lists(schema.target[0]) or any(f.per_token for f in signature)
        ):
            return word_labels(self.table, schema.target[0])[0].relabelled(schema.relabel)
        return self._target(schema.target[0], schema).select(self.rows(schema))

    def count(self, schema: Schema) -> int:
        return len(self.rows(schema))

    def rows(self, schema: Schema) -> Array:
        """Each example's row. A window's is that of its first target, or else its last."""
        inputs, targets = self._rows(schema)
        return targets[:, 0] if targets.shape[1] else inputs[:, -1]

    def column(self, name: str, schema: Schema) -> Labels:
        return column_labels(self.table, name).select(self.rows(schema))

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        kept = self.rows(schema)
        if "Parquet" in self.form:
            split_parquet(Path(self.source), {path: kept[rows] for path, rows in shares.items()})
            return
        if schema.tokenizer and "JSON" in self.form:
            objects = {name: self.table.objects(name) for name in self.table.headings}
            for path, rows in shares.items():
                records = (
                    {name: cells[row] for name, cells in objects.items()} for row in kept[rows].tolist()
                )
                Path(f"{path}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
            return
        if listed := [
            name for name in self.table.headings if "JSON" in self.form and self.table.holds_lists(name)
        ]:
            raise InputError(
                f"{self.source}: a CSV file cannot hold the lists of column {listed[0]}; save it as Parquet"
            )
        headings, columns = zip(*self.table.cells(), strict=True)
        columns = tuple(
            self._moved(cells) if all(map(has_picture_suffix, cells)) else cells for cells in columns
        )
        stated = self.table.stated  # kept, so that the experiment's keys suit the new files too
        encoding = stated.encoding or "utf-8-sig"  # Excel needs the BOM
        for path, rows in shares.items():
            with Path(f"{path}.csv").open("w", encoding=encoding, newline="") as file:
                writer = csv.writer(file, delimiter=stated.delimiter or ",")
                writer.writerows([[]] * (int(stated.header or 1) - 1))
                writer.writerows([] if self.table.is_numbered else [map(escape, headings)])
                writer.writerows([escape(column[row]) for column in columns] for row in kept[rows].tolist())

    def notes(self, schema: Schema, signature: Signature) -> list[str]:
        schema = self._own(schema)
        if schema.tokenizer and signature:
            schema = with_text_columns(schema, signature, self.table)
        placing = (schema.window.time, schema.window.series) if schema.window else ()
        used = {
            self.table.heading(name)
            for name in (*self._used(schema), *placing)
            if name and name in self.table
        }
        unused = [heading for heading in self.table.headings if heading not in used]
        unused += [f"the unnamed column {number}" for number in self.table.unnamed]
        kept, what = self.count(schema), "windows" if schema.window else "rows"
        dropped = self._kept[3]
        notes = {
            f"it has no header, so its columns are 1 to {len(self.table.header)}": self.table.is_numbered,
            f"columns not used: {listing(unused, 16)}": unused,
            f"{what} dropped for a missing value: {dropped:,} of {kept + dropped:,}": dropped,
            f"missing values filled in: {self._filled:,}": self._filled,
        }
        return [note for note, applies in notes.items() if applies] + [
            *self._unseen.values(),
            *self._text_notes,
        ]

    def _gather_text(self, schema: Schema, signature: Signature) -> Dataset:
        tokenized = Tokenized(self.table, self.rows(schema), schema, signature)
        self._text_notes, whole = tokenized.notes, tuple(f for f in signature if f.target and not f.per_token)
        labels = {
            f.name: self._array(f, names, schema, False) for f, names in _share_out(schema, whole, "target")
        }
        data = tokenized.dataset
        return dataclasses.replace(data, arrays={**data.arrays, **cast(dict[str, Array], labels)})

    def _own(self, schema: Schema) -> Schema:
        """The schema with this table's target column, if the targets were passed separately."""
        return replace(schema, target=(SEPARATE_TARGET,)) if SEPARATE_TARGET in self.table else schema

    def _array(self, field: Field, columns: Sequence[str], schema: Schema, raw: bool) -> Array | Lazy:
        places = self._rows(schema)[field.target]
        count, place = class_count(field), f"{self.source}: column {columns[0]}"
        if count and len(columns) == 1 and (schema.classes or schema.relabel or field.dtype == "int64"):
            own = self._own_classes.get(self.table.heading(columns[0]), [])
            labels = self._target(columns[0], schema).select(places[:, 0]).named(own, schema.classes)
            return conform_array(labels.numbered(schema.classes, field), field, place)
        if count == len(columns) and field.dtype == "int64":
            return self._from_one_hot(field, columns, schema, places[:, 0])
        if (
            len(columns) == 1
            and not field.target
            and any(map(has_picture_suffix, self.table.first(columns[0], 1)))
        ):
            return self._pictures(field, columns[0], schema, places[:, 0])
        rows, again = np.unique(places, return_inverse=True) if schema.window else (places[:, 0], None)
        dtype = np.float64 if raw else field.dtype
        blocks = [self._block(name, field, schema, rows).astype(dtype, copy=False) for name in columns]
        if len(blocks) == 1 and blocks[0].ndim > 2 and again is None:
            return conform_array(blocks[0], field, place, raw=raw)
        values = _side_by_side([block.reshape(len(rows), -1) for block in blocks])
        if field.survival and values.shape[1] == 2 and (fault := first_fault(values, field)):
            hint = f'; if that is the time, write target = ["{columns[-1]}", "{columns[0]}"]'
            raise self.table.error(
                rows[fault[0][0]], columns[-1], f"it has {values[fault[0]]:g}: {fault[1]}{hint}"
            )
        if again is not None:
            values = values[again.reshape(places.shape)]
            is_turned = schema.layout == "channels-first" and not field.target
            values = (values.mT if is_turned else values).reshape(len(places), -1)
        fixed, free = math.prod(size or 1 for size in field.shape), field.shape.count(None)
        if free > 1 or (values.shape[1] % fixed if free else values.shape[1] != fixed):
            key = "data.target" if field.target else "data.features or data.ignore"
            names = [name for column in columns for name in one_hot_names(column, schema)]
            raise InputError(
                f"{self.source}: the model's {field.name} takes {fixed} values, and the columns give "
                f"{values.shape[1]} ({listing(names)}); set {key}, or change the model"
            )
        return values.reshape(len(values), *(size or -1 for size in field.shape))

    def _from_one_hot(self, field: Field, columns: Sequence[str], schema: Schema, rows: Array) -> Array:
        flags = np.stack(
            [self._block(name, replace(field, high=1), schema, rows) for name in columns], axis=1
        )
        if (wrong := flags.sum(1) != 1).any():
            cause = f"{listing(columns)} must have exactly one 1 to name a class"
            raise self.table.error(
                rows[wrong.argmax()], columns[0], f'{cause}; for many labels, set model.loss = "bce"'
            )
        return np.asarray(flags.argmax(1).reshape(-1, *(1 for _ in field.shape)))

    def _pictures(self, field: Field, name: str, schema: Schema, rows: Array) -> Lazy:
        cells, pixels = self.table.text(name), Pixels(schema, field, self.source)
        paths = [self._path(cells[row]) for row in rows]
        if absent := [at for at, path in enumerate(paths) if not path.is_file()]:
            others = f", nor are {len(absent) - 1:,} more" * (len(absent) > 1)
            cause = f"there is no file {paths[absent[0]]}{others}; a path starts from the table's folder"
            raise self.table.error(rows[absent[0]], name, cause)
        return Lazy(len(paths), lambda some: np.stack([pixels.read(paths[at]) for at in some]))

    def _path(self, cell: str) -> Path:
        return self._folder / cell.replace("\\", "/")

    def _moved(self, cells: list[str]) -> list[str]:
        """Pictures' paths for a copy of the table that lies elsewhere."""
        return [str(self._path(cell).absolute()) for cell in cells]

    def _block(self, name: str, field: Field, schema: Schema, rows: Array) -> Array:
        """One column's values. NaN stands for those that preprocessing will replace with the mean."""
        fills = schema.missing not in ("refuse", "drop") and not field.target
        if options := categories_of(self.table, name, schema):
            return self._one_hot(name, options, schema, rows, fills)
        values = self._numbers(name, field, allow_empty=schema.missing != "refuse")
        values = values if len(rows) == len(values) else values[rows]
        empty = np.isnan(values)
        self._filled += int(empty.sum())
        values[empty] = 0 if isinstance(schema.missing, str) else schema.missing
        if fault := first_fault(values, field):
            raise self.table.error(rows[fault[0][0]], name, f"it has {values[fault[0]]:g}: {fault[1]}")
        if schema.missing == "mean":
            values[empty] = np.nan
        return values

    def _one_hot(
        self, name: str, options: Sequence[object], schema: Schema, rows: Array, fills: bool
    ) -> Array:
        words = column_labels(self.table, name).select(rows)
        found = words.find(options, missing=-1 if fills else None)
        strange = [at for at, word in enumerate(words.names) if found[at] is None and not is_missing(word)]
        if strange and schema.unseen != "refuse":
            other = Labels.of(["other"], words.error).find(options)[0] if schema.unseen == "other" else -2
            found = [other if at in strange else place for at, place in enumerate(found)]
            count, examples = (
                int(np.isin(words.codes, strange).sum()),
                listing((quoted(words.names[at]) for at in strange), 3),
            )
            note = (
                f"values of {name} outside its categories, read as {schema.unseen}: {count:,} of "
                f"{len(rows):,} ({examples})"
            )
            if 2 * count > len(rows) > 1:
                log.warning("%s: %s. Its categories are %s", self.source, note, listing(options))
            else:
                self._unseen[name] = note
        places = words.require(found, f"is not one of its data.categories: {listing(options, 16)}")
        self._filled += int((places == -1).sum())
        flags: Array = (places[:, None] == np.arange(len(options))).astype(np.float32)
        flags[places == -1] = np.nan if schema.missing == "mean" else 0
        return flags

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
                ways = '"drop"' if field.target else '"mean" or "drop"'
                raise InputError(f"{error}; fill it in, or set data.missing = {ways}") from None
            raise

    def _rows(self, schema: Schema) -> tuple[Array, Array]:
        """The rows of each example's inputs, and of its targets.

        Unless missing values are refused, an example without its target is dropped.
        """
        key = (
            schema.missing,
            schema.features,
            schema.target,
            schema.classes,
            schema.categories,
            schema.window,
            self._used(schema),
        )
        if self._kept[0] != key:
            if not len(self.table):
                raise InputError(f"{self.source}: the table has no rows")
            each = np.arange(len(self.table))[:, None]
            inputs, targets = (
                windows.cut(self.table, schema.window, bool(schema.target)) if schema.window else (each, each)
            )
            before = len(inputs)
            if schema.text or schema.prompt or schema.messages:
                inputs = targets = each[has_text(self.table, schema)]
            if schema.missing != "refuse":
                needed = schema.features if schema.missing == "drop" else None
                kept = self._complete(needed or (), schema)[inputs].all(1) & self._complete(
                    schema.target or (), schema
                )[targets].all(1)
                if not kept.any():
                    raise InputError(f"{self.source}: every row has a missing value")
                inputs, targets = inputs[kept], targets[kept]
            self._kept = key, inputs, targets, before - len(inputs)
        return self._kept[1:3]

    def _complete(self, names: Sequence[str], schema: Schema) -> Array:
        """Whether each row has a value in all these columns."""
        complete = np.ones(len(self.table), bool)
        for name in names:
            options, is_target = categories_of(self.table, name, schema), name in (schema.target or ())
            is_picture = any(map(has_picture_suffix, self.table.first(name, 8)))
            if schema.tokenizer and self.table.holds_lists(name):
                continue
            if is_target and not options and (values := quantities(self.table, name, schema)) is not None:
                complete &= ~np.isnan(values)
            elif options or is_picture or (is_target and not self.table.holds_lists(name)):
                words = self._target(name, schema) if is_target else column_labels(self.table, name)
                complete &= ~words.missing(options or schema.classes or ())
            else:
                values = self.table.numbers(name, allow_empty=True)
                complete &= ~np.isnan(values).reshape(len(values), -1).any(axis=1)
        return complete

    def _used(self, schema: Schema) -> tuple[str, ...]:
        single = filter(None, (schema.response, schema.messages))
        return (
            *(schema.features or ()),
            *(schema.target or ()),
            *(schema.text or schema.prompt or ()),
            *single,
        )

    def _target(self, name: str, schema: Schema) -> Labels:
        if name not in self._targets:
            self._targets[name] = column_labels(self.table, name)
        return self._targets[name].relabelled(schema.relabel)


def _side_by_side(blocks: Sequence[Array]) -> Array:
    values = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)), blocks[0].dtype)
    for at in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(at, at + _ROWS_AT_ONCE)
        np.concatenate([block[rows] for block in blocks], axis=1, out=values[rows])
    return values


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
