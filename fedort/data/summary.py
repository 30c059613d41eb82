"""Describes what was read from a site's data, for `fedort client --check`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedort.config.settings import Schema
from fedort.core.errors import shape_text
from fedort.core.signature import IGNORED, Field, Signature
from fedort.core.text import aligned, escaped
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.schema.columns import one_hot_names
from fedort.data.schema.labels import class_count
from fedort.data.schema.statistics import MIN_VALUES
from fedort.data.text.padding import token_input, trimmed
from fedort.data.text.tokenizer import load_tokenizer

_MOST_LINES = 50
_MOST_SHOWN = 400  # characters of a text


def describe(examples: Examples, data: Dataset, schema: Schema, signature: Signature) -> str:
    """Summarise data that is not yet preprocessed. It reads every example, so any bad one raises an error."""
    if schema.tokenizer:
        return _describe_text(examples, data, schema, signature)
    names = {field.name: _column_names(field, schema, signature) for field in signature}
    ranges: dict[str, list[np.ndarray]] = {field.name: [] for field in signature}
    tally: Counter[tuple[str, int]] = Counter()
    for chunk in data.chunks():
        for field in signature:
            values = chunk.arrays[field.name].reshape(-1, len(names[field.name]))
            ranges[field.name] += [np.fmin.reduce(values), np.fmax.reduce(values)]
            if class_count(field):
                tally.update((field.name, label) for label in values.ravel().round().astype(int).tolist())

    lines = [f"{data.source}: {len(data):,} examples, from {examples.form}"]
    first = data.take(slice(1)).arrays
    for field in signature:
        if count := class_count(field):
            lines.append("Examples of each class:" if field.name == "target" else f"Classes of {field.name}:")
            classes = schema.classes or range(count)
            lines += _aligned([(str(name), f"{tally[field.name, at]:,}") for at, name in enumerate(classes)])
        else:
            lines.append(f"The model's {field.name}, of shape {shape_text(first[field.name].shape[1:])}:")
            spans = (
                f"{np.fmin.reduce(ends):g} to {np.fmax.reduce(ends):g}"
                for ends in np.transpose(ranges[field.name])
            )
            lines += _aligned(list(zip(names[field.name], spans, strict=True)))
    lines += [note[0].upper() + note[1:] for note in examples.notes(schema, signature)]
    if schema.awaits_statistics and len(data) >= MIN_VALUES:
        lines.append("Joining sends each feature's count, sum and sum of squares, for standardizing")
    return "\n".join(map(escaped, lines))


def _describe_text(examples: Examples, data: Dataset, schema: Schema, signature: Signature) -> str:
    """The first example as the model gets it, and the part of it that has a loss."""
    assert schema.tokenizer
    tokenizer, first = (
        load_tokenizer(schema.tokenizer),
        trimmed(data.take(slice(1)), schema, signature).arrays,
    )
    lines = [f"{data.source}: {len(data):,} examples, from {examples.form}"]
    for field in token_input(signature), *(field for field in signature if field.shifted):
        ids = [token for token in first[field.name][0].tolist() if token != IGNORED]
        what = "It learns to write" if field.target else "The first is"
        lines.append(f"{what} {len(ids):,} tokens: {tokenizer.decode(ids, special=True)[:_MOST_SHOWN]!r}")
    lines += [note[0].upper() + note[1:] for note in examples.notes(schema, signature)]
    return "\n".join(map(escaped, lines))


def _column_names(field: Field, schema: Schema, signature: Signature) -> Sequence[str]:
    """The column name of each value in a flat field, or one name for all if the schema has none."""
    columns = (schema.target if field.target else schema.features) or ()
    names = [name for column in columns for name in one_hot_names(column, schema)]
    alone = sum(other.target == field.target for other in signature) == 1
    return names if alone and field.shape == (len(names),) else ["values"]


def _aligned(rows: Sequence[tuple[str, str]]) -> list[str]:
    more = [f"  and {len(rows) - _MOST_LINES:,} more"] if len(rows) > _MOST_LINES else []
    return [f"  {line}" for line in aligned(rows[:_MOST_LINES], "<<")] + more
