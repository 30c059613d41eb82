"""Examples from anything with numbered items: a dataset of PyTorch or Hugging Face, or a list."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset, Stream
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.arrays import are_class_numbers
from fedort.data.formats.pixels import Pixels, is_picture
from fedort.data.formats.tables.frames import as_text
from fedort.data.formats.tables.table import USUAL_TARGETS
from fedort.data.lazy import to_numpy
from fedort.data.schema.conform import conform_array, names_for
from fedort.data.schema.labels import Labels, class_count


def is_row(item: object) -> bool:
    """Whether an item is a table's row, which is a mapping of names to scalars."""
    return isinstance(item, Mapping) and all(
        value is None or np.isscalar(value) or getattr(value, "ndim", None) == 0 for value in item.values()
    )


def as_columns(items: Any) -> dict[str, list[Any]]:
    """Transpose a sequence of rows into columns."""
    rows = [items[at] for at in range(len(items))]
    return {key: [_item(row.get(key)) for row in rows] for key in rows[0]}


def own_classes(items: Any, key: Any) -> list[str]:
    """A dataset's own class names, as PyTorch and Hugging Face provide them, or an empty list."""
    while hasattr(items, "dataset"):  # PyTorch's Subset
        items = items.dataset
    features, classes = getattr(items, "features", None), getattr(items, "classes", ())
    names = getattr(features.get(key), "names", None) if isinstance(features, Mapping) else None
    return [str(name) for name in names or (classes if np.ndim(classes) == 1 else ())]


class IndexableExamples(Examples):
    """Examples from an indexable dataset. Items are fetched each time, so they may be random."""

    form = "a dataset in Python"

    def __init__(self, items: Any, source: str) -> None:
        self._items, self.source = items, source

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        keys = self._keys(schema, signature)
        raw = raw_input(schema, signature)

        def read(rows: Array) -> dict[str, Array]:
            items = [self._items[row] for row in rows.tolist()]
            arrays = {}
            for field, key in keys.items():
                values = self._values([item[key] for item in items], rows, key, field, schema)
                arrays[field.name] = conform_array(values, field, self._place(key), rows, field.name == raw)
            return arrays

        return Dataset({}, self.source, Stream(read, np.arange(len(self._items)), repeatable=False))

    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        """The labels if they are text. Numbers give None, to save a pass over every item."""
        key = self._keys(schema, signature)[signature[-1]]
        if not isinstance(self._items[0][key], str):
            return None
        rows = np.arange(len(self._items))
        return self._words([self._items[row][key] for row in rows.tolist()], rows, key)

    def _keys(self, schema: Schema, signature: Signature) -> dict[Field, Any]:
        """The key or position of each field within an item."""
        item = self._items[0]
        if isinstance(item, tuple | list) and len(item) == len(signature):
            return {field: at for at, field in enumerate(signature)}
        if not isinstance(item, Mapping):
            needed = listing(field.name for field in signature)
            raise InputError(f"{self.source}: each item must be a dict, or a tuple of {needed}")
        keys: dict[Field, Any] = {}
        for field in sorted(signature, key=lambda field: not field.target):
            kin = [other for other in signature if other.target == field.target]
            stated = (schema.target if field.target else schema.features) or ()
            others = [key for key in item if key not in (*keys.values(), *schema.ignore)]
            usual = USUAL_TARGETS if field.target else others if len(others) == 1 else ("image", "img")
            options = [stated[kin.index(field)]] if len(stated) == len(kin) else []
            options += [*names_for(field, signature), *(usual if len(kin) == 1 else ())]
            keys[field] = next((key for key in options if key in item), None)
            if keys[field] is None:
                raise InputError(
                    f"{self.source}: no key of the items is {options[0]}; they have {listing(item)}. "
                    f"Name the right one in data.{'target' if field.target else 'features'}"
                )
        return {field: keys[field] for field in signature}

    def _values(self, values: list[Any], rows: Array, key: Any, field: Field, schema: Schema) -> Any:
        if is_picture(values[0]) and not field.target:
            pixels = Pixels(schema, field, self.source)
            return [
                pixels.convert(v, f"{self.source}: item {row}") for v, row in zip(values, rows, strict=True)
            ]
        values = [to_numpy(value) for value in values]
        if not class_count(field) or any(value.size != 1 for value in values):
            return values
        labels = [value.item() for value in values]
        words = self._words(labels, rows, key)
        named = words.named(own_classes(self._items, key), schema.classes).relabelled(schema.relabel)
        if named is words and are_class_numbers(np.array(labels), schema):
            return labels
        return named.numbered(schema.classes, field)

    def _words(self, labels: list[Any], rows: Array, key: Any) -> Labels:
        return Labels.of(
            map(as_text, labels), lambda at, why: InputError(f"{self._place(key)}: row {rows[at]}: {why}")
        )

    def _place(self, key: Any) -> str:
        return f"{self.source}: item[{key!r}]"


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
