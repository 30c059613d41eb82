"""Prepares unlabelled data for prediction, in the way that the training data was prepared."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import DETECTED, Schema, TextFormat
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.indexable import is_row
from fedort.data.formats.pictures import PictureExamples, has_picture_suffix
from fedort.data.formats.pixels import Pixels, is_picture
from fedort.data.formats.tables.frames import from_columns, is_frame
from fedort.data.formats.tables.table import FormatError
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.lazy import Lazy
from fedort.data.names import normalise
from fedort.data.schema.conform import conform
from fedort.data.schema.preprocessing import preprocess
from fedort.data.sources import IN_MEMORY, Source, read

_LEAST_FOR_OWN_STATISTICS = 10  # examples


def read_unlabelled(source: Source, schema: Schema, saved: TextFormat) -> Examples:
    """Open data that may lack its labels. A table without a header then has fewer columns."""
    try:
        return read(source, "test", text_format=saved)
    except FormatError as error:
        targets = set(map(normalise, schema.target or ()))
        with suppress(InputError, ValueError):
            columns = tuple(name for name in saved.columns or () if normalise(name) not in targets)
            return read(source, "test", text_format=replace(saved, columns=columns))
        raise error


def read_query(value: Any, schema: Schema, inputs: Signature, saved: TextFormat = DETECTED) -> Dataset | None:
    """The model's inputs for a table, for pictures or for opened examples, and None for anything else."""
    items = value if isinstance(value, list | tuple) and value else [value]
    if schema.tokenizer and isinstance(value, list | tuple) and all(isinstance(item, str) for item in items):
        as_text = replace(schema, text=("text",), prompt=None, response=None, messages=None)
        data = _table(TableExamples(from_columns({"text": list(items)}, IN_MEMORY)), as_text, inputs)
    elif isinstance(value, PictureExamples):
        data = _pictures(value.paths, schema, inputs)
    elif isinstance(value, Examples):
        data = (
            _table(value, schema, inputs)
            if isinstance(value, TableExamples)
            else value.gather(replace(schema, target=None), inputs)
        )
    elif all(is_picture(item) or (_is_path(item) and has_picture_suffix(os.fspath(item))) for item in items):
        data = _pictures(items, schema, inputs)
    elif isinstance(value, Mapping) and not is_row(value):
        data = _table(TableExamples(from_columns(value, IN_MEMORY)), schema, inputs)
    elif _is_path(value) or is_frame(value) or is_row(items[0]):
        examples = read_unlabelled(list(items) if is_row(items[0]) else value, schema, saved)
        if not isinstance(examples, TableExamples):
            raise InputError(f"{examples.source}: give a table, pictures, or the arrays themselves")
        data = _table(examples, schema, inputs)
    else:
        return None
    return as_trained(data, schema, inputs)


def as_trained(data: Dataset, schema: Schema, inputs: Signature) -> Dataset:
    """Preprocess inputs. If each site standardized by its own statistics, these examples stand for a site."""
    if schema.standardize == "site" and len(data) < _LEAST_FOR_OWN_STATISTICS:
        raise InputError(
            f"{data.source}: the model standardizes by each site's own statistics, so it needs at least "
            f"{_LEAST_FOR_OWN_STATISTICS} examples at once. The model that a device keeps has that site's"
        )
    return preprocess(data, schema, inputs)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _pictures(items: Any, schema: Schema, inputs: Signature) -> Dataset:
    pixels = Pixels(schema, inputs[0], IN_MEMORY)

    def fetch(rows: Array) -> Array:
        return np.stack(
            [
                pixels.read(Path(items[at]))
                if _is_path(items[at])
                else pixels.convert(items[at], f"picture {at}")
                for at in rows
            ]
        )

    return conform({inputs[0].name: Lazy(len(items), fetch)}, inputs, IN_MEMORY, raw_input(schema, inputs))


def _table(examples: TableExamples, schema: Schema, inputs: Signature) -> Dataset:
    if not (schema.features or schema.tokenizer):
        raise InputError(f"{examples.source}: the model records no feature names, so give it an array")
    return examples.gather(for_every_row(schema), inputs)


def for_every_row(schema: Schema) -> Schema:
    """The schema without a target, and without dropping rows, since each needs its own answer."""
    return replace(schema, target=None, missing="refuse" if schema.missing == "drop" else schema.missing)
