"""Infers a schema's unset keys from the data, and checks the schema against the model."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data.augmentation.canvas import check_augment
from fedort.data.examples import Examples
from fedort.data.formats.arrays import ArrayExamples
from fedort.data.formats.tables.table import Table
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.names import normalise, quoted, tidy
from fedort.data.schema.infer_columns import infer_columns, with_window
from fedort.data.schema.labels import Labels, class_count, in_order, is_ignored, is_missing, key_of, number_of
from fedort.data.schema.problems import all_problems, toml
from fedort.data.schema.statistics import feature_count, quantity
from fedort.data.text.columns import with_text_columns
from fedort.data.text.prose import ProseExamples
from fedort.data.text.tokenizer import packed

log = logging.getLogger(__name__)

_TEXT_KEYS = ("text", "prompt", "response", "messages")


def infer(
    schema: Schema,
    signature: Signature,
    train: Sequence[Examples],
    test: Examples | None,
    owner: str | None = None,
    is_open: bool = False,
) -> Schema:
    """Fill in the schema's target, features, categories and classes where they are unset.

    Test data takes precedence, because a server has nothing else and must reach the same schema.
    An empty signature means that there is no model to ask, or with `is_open`, that it is yet to be sized.
    The column `owner` names each row's client.
    """
    given, sources = schema, [test, *train] if test else list(train)
    if schema.tokenizer:
        schema = replace(schema, tokenizer=packed(schema.tokenizer))
        if sources and all(isinstance(examples, ProseExamples) for examples in sources):
            given = schema = replace(schema, text=("text",), prompt=None, response=None, messages=None)
    if (tables := tables_of(sources)) and schema.tokenizer:
        schema = with_text_columns(schema, signature, tables[0], owner)
    elif tables:
        deciding = tables[:1] if isinstance(test, TableExamples) else tables
        schema = infer_columns(schema, signature, deciding, owner, tables, is_open)
    inputs = [field for field in signature if not field.target]
    schema = with_window(schema, inputs[0]) if len(inputs) == 1 else schema
    _check(schema, signature)
    targets = [field for field in signature if field.target]
    if schema.classes is None and len(targets) == 1 and (count := _named_count(targets[0], schema)):
        if tables and len(schema.target or ()) == count:  # one-hot columns
            schema = replace(schema, classes=schema.target)
        else:
            with all_problems(tables, schema, ()):
                classes = _classes(schema, signature, targets[0], sources, complete=bool(train))
            schema = replace(schema, classes=classes and tuple(classes))
    for key in (
        (*_TEXT_KEYS, "target", "features", "categories", "classes")
        if signature or is_open
        else ("target", "classes")
    ):
        if (names := getattr(schema, key)) != getattr(given, key) and names:
            shown = toml(names) if isinstance(names, str | dict) else f"[{listing(map(toml, names), 40)}]"
            order = ", of which the second is positive" * (key == "classes" and len(names) == 2)
            log.info("note: taking data.%s = %s%s", key, shown, order)
    return schema


def infer_classes(schema: Schema, count: int, sources: Sequence[Examples]) -> tuple[str, ...] | None:
    """The names of so many classes, for a model that is yet to be prepared."""
    target = Field("target", "int64", (), True, 0, count - 1)
    if tables_of(sources) and len(schema.target or ()) == count:  # one-hot columns
        return schema.target
    return _classes(schema, (target,), target, sources, complete=True)


def tables_of(sources: Iterable[Examples]) -> list[Table]:
    return [examples.table for examples in sources if isinstance(examples, TableExamples)]


def _classes(
    schema: Schema, signature: Signature, field: Field, sources: Sequence[Examples], complete: bool
) -> tuple[str, ...] | None:
    """The class names in order, or None if the labels are class numbers already."""
    count = _named_count(field, schema)
    columns = [(examples, examples.labels(schema, signature)) for examples in sources]
    # A number in an array that is no class number is a mistake, and not a name.
    named = [
        labels
        for examples, labels in columns
        if labels and not (isinstance(examples, ArrayExamples) and all(map(_is_numeral, labels.names)))
    ]
    tally = _tally(named, tidy)
    spellings = [name for name, _ in tally.most_common() if name and not is_ignored(name, field)]
    present = [name for name in spellings if not is_missing(name)]
    whole = field.dtype == "int64"
    numbers = [number_of(name) for name in present]
    if all(n is not None and 0 <= n <= count - 1 and (isinstance(n, int) or not whole) for n in numbers):
        return None
    # Spellings of one word are one class, unless only telling them apart gives the model's count.
    classes = list({key_of(name): name for name in reversed(present)}.values())
    for wider in (list({key_of(name): name for name in reversed(spellings)}.values()), present):
        if len(classes) < count == len(wider):
            classes = wider
    if len(classes) > count:
        raise _too_many(classes, count, named)
    if len(classes) < count and (not complete or None not in numbers):
        raise InputError(
            f"{sources[0].source}: the labels are {listing(in_order(classes))}, and the model has {count} "
            "classes; name them all, in order, in data.classes"
        )
    return tuple(in_order(classes))


def _named_count(field: Field, schema: Schema) -> int:
    """How many classes a target has, if the data may give them by name: for examples, or for words."""
    is_for_words = schema.tokenizer and field.per_token and not field.shifted
    return (field.high or 0) + 1 if is_for_words else class_count(field) or 0


def _tally(columns: Sequence[Labels], spelling: Callable[[str], str]) -> Counter[str]:
    """How many rows have each label, counting together the labels that `spelling` makes equal."""
    tally: Counter[str] = Counter()
    for labels in columns:
        for name, rows in zip(labels.names, np.bincount(labels.codes).tolist(), strict=True):
            tally[spelling(name)] += rows
    return tally


def _is_numeral(name: str) -> bool:
    return not name or number_of(name) is not None or name.endswith("inf")


def _too_many(classes: list[str], count: int, columns: Sequence[Labels]) -> InputError:
    """The error for more labels than classes. It points at the rarest, which is likeliest to be a typo."""
    sizes = _tally(columns, key_of)
    rarest = min(map(key_of, classes), key=lambda key: (sizes[key], key))
    labels, code = next((c, at) for c in columns for at, name in enumerate(c.names) if key_of(name) == rarest)
    measured = len(classes) > 10 * count and all(map(_is_numeral, classes))
    hint = '; to predict a quantity, set model.loss = "mse"' * measured
    if not measured and count and sizes[rarest] > 1:
        kept = in_order(classes)
        hint = (
            f"; to merge labels, set data.relabel = {toml(dict.fromkeys(kept[count:][:8], kept[count - 1]))}"
        )
    return labels.error(
        int((labels.codes == code).argmax()),
        f"{quoted(labels.names[code])} is the rarest of {len(classes)} labels "
        f"({listing(in_order(classes))}), and the model has {count} classes{hint}",
    )


def _check(schema: Schema, signature: Signature) -> None:
    columns = (*(schema.features or ()), *(schema.target or ()))
    for names in schema.features or (), schema.target or ():
        for name in (name for name, times in Counter(map(tidy, names)).items() if times > 1):
            raise InputError(f"data.features and data.target name the column {name} twice")
    both = [name for name in schema.features or () if normalise(name) in map(normalise, schema.target or ())]
    if both and not (schema.window and schema.window.horizon):
        raise InputError(
            f"data.features and data.target name the column {both[0]} twice; to predict its next value from "
            "the rows before, set data.window to their number"
        )
    for key, labels in {"classes": schema.classes or (), **(schema.categories or {})}.items():
        spelled = Counter(tidy(str(name)) if number_of(name) is None else key_of(name) for name in labels)
        for name in (name for name, times in spelled.items() if times > 1):
            raise InputError(f"data.{key if key == 'classes' else f'categories.{key}'} has {name} twice")
    for name in schema.categories or ():
        if schema.features and normalise(name) not in map(normalise, columns):
            raise InputError(f"data.categories: {name} is not one of data.features")
    if not signature:
        return
    check_augment(schema, signature)
    counts = [count for field in signature if field.target and (count := field.high and field.high + 1)]
    if schema.classes and len(schema.classes) > max(counts, default=0):
        has = f"has {max(counts)}" if counts else "is no classifier"
        raise InputError(f"data.classes names {len(schema.classes)} classes, and the model {has}")
    if schema.preprocesses and np.dtype(signature[0].dtype).kind != "f":
        raise InputError(
            f"data.scale, mean, std and standardize need real numbers, and the model's {signature[0].name} "
            f"takes {signature[0].dtype}"
        )
    if schema.scales_target:
        quantity(schema, signature)
    if schema.standardize:
        feature_count(schema, signature)
    for key, values in (("mean", schema.mean or ()), ("std", schema.std or ())):
        if len(values) > 1 and len(values) != (width := feature_count(schema, signature)):
            raise InputError(
                f"data.{key} has {len(values)} values, and the model has {width} features or channels"
            )
