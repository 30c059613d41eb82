"""Prepares unlabelled data for prediction, in the way that the training data was prepared."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import raw_input
from fedort.data.formats.indexable import is_row
from fedort.data.formats.pictures import has_picture_suffix
from fedort.data.formats.pixels import Pixels, is_picture
from fedort.data.formats.tables.frames import from_columns, is_frame
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.lazy import to_numpy
from fedort.data.schema.conform import conform
from fedort.data.schema.preprocessing import preprocess
from fedort.data.sources import IN_MEMORY, read


def read_query(value: Any, schema: Schema, inputs: Signature) -> Mapping[str, Array] | None:
    """The model's inputs for a table or for pictures, and None for anything else."""
    items = value if isinstance(value, list | tuple) and value else [value]
    if all(is_picture(item) or (_is_path(item) and has_picture_suffix(os.fspath(item))) for item in items):
        data = _pictures(items, schema, inputs)
    elif isinstance(value, Mapping) and not is_row(value):
        data = _table(TableExamples(from_columns(value, IN_MEMORY)), schema, inputs)
    elif _is_path(value) or is_frame(value) or is_row(items[0]):
        examples = read(list(items) if is_row(items[0]) else value)
        if not isinstance(examples, TableExamples):
            raise InputError(f"{examples.source}: give a table, pictures, or the arrays themselves")
        data = _table(examples, schema, inputs)
    else:
        return None
    return preprocess(data, schema, inputs).arrays


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _pictures(items: Any, schema: Schema, inputs: Signature) -> Dataset:
    pixels = Pixels(schema, inputs[0], IN_MEMORY)
    arrays = [
        pixels.read(Path(item)) if _is_path(item) else pixels.convert(item, f"picture {at}")
        for at, item in enumerate(items)
    ]
    return conform({inputs[0].name: to_numpy(arrays)}, inputs, IN_MEMORY, raw_input(schema, inputs))


def _table(examples: TableExamples, schema: Schema, inputs: Signature) -> Dataset:
    if not schema.features:
        raise InputError(f"{examples.source}: the model records no feature names, so give it an array")
    missing = "refuse" if schema.missing == "drop" else schema.missing  # every row needs its own answer
    return examples.gather(replace(schema, target=None, missing=missing), inputs)
