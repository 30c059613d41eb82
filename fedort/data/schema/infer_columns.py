"""Infers which of a table's columns are the target and the features, and which hold categories."""

import logging
import math
from collections.abc import Sequence

from msgspec.structs import replace

from fedort.config.settings import Schema, Window
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data.formats.tables.frames import SEPARATE_TARGET
from fedort.data.formats.tables.table import USUAL_TARGETS, Table
from fedort.data.names import normalise, quoted
from fedort.data.schema.columns import find_categories, kind_of, label_values, one_hot_names
from fedort.data.schema.labels import key_of
from fedort.data.schema.problems import Problem, as_error, find_problems, toml

log = logging.getLogger(__name__)

# Names that bear out the guess of a last column.
_OUTCOMES = (
    "outcome",
    "diagnosis",
    "result",
    "response",
    "category",
    "species",
    "price",
    "output",
    "activity",
)


def infer_columns(
    schema: Schema,
    signature: Signature,
    tables: Sequence[Table],
    owner: str | None,
    all_tables: Sequence[Table],
    is_open: bool = False,
) -> Schema:
    """Complete the schema from `tables`.

    `is_open` says that the model will be sized to fit, and confirms nothing.
    """
    first, window = tables[0], schema.window
    if window:
        schema = replace(schema, window=(window := replace(window, series=window.series or owner)))
        for name in filter(None, (window.time, window.series)):
            first.heading(name)
    spared = (*schema.ignore, *filter(None, [owner, *((window.time, window.series) if window else ())]))
    doubt = None
    if schema.target is None:
        target, doubt = _target(schema, signature, first, spared, is_open)
        schema = replace(schema, target=tuple(target))
    inputs = [field for field in signature if not field.target]
    if len(inputs) > 1:
        schema = replace(schema, features=schema.features or tuple(field.name for field in inputs))
    elif inputs or is_open:
        schema = _features(schema, next(iter(inputs), None), tables, spared)
    elif schema.features is None:
        schema = replace(schema, features=tuple(_spare(schema, tables, spared)))
    if doubt:
        others = find_problems(all_tables, schema, ())
        raise (
            as_error([doubt, *others], schema)
            if others
            else InputError(f"{doubt.text}, as in target = {toml(doubt.keys['target'])}")
        )
    return schema


def _target(
    schema: Schema, signature: Signature, table: Table, spared: Sequence[str], is_open: bool
) -> tuple[list[str], Problem | None]:
    """The likeliest target, and why it could well be wrong, if it could."""
    targets = [field for field in signature if field.target]
    if len(targets) > 1:
        return [field.name for field in targets], None
    if any(field.survival for field in targets):
        raise InputError('the loss is Cox\'s, so name its two columns, as in data.target = ["time", "event"]')
    taken = {table.heading(name) for name in (*(schema.features or ()), *spared) if name in table}
    spare = [heading for heading in table.headings if heading not in taken]
    usual = [SEPARATE_TARGET, *(field.name for field in targets), *USUAL_TARGETS]
    named = [table.heading(name) for name in usual if name in table and table.heading(name) in spare]
    if not spare:
        raise InputError(f"{table.source}: no column is left to be the target; set data.target")
    guess = table.heading((named or spare[-1:])[0])  # which refuses a name that two columns have
    is_axis = normalise(guess) == "y" and "x" in table and ("z" in table or (is_open and guess != spare[-1]))
    if not (is_axis or (is_open and not named and len(spare) > 1)):
        return [guess], None
    labels = {name: values for name in spare if (values := label_values(table, name))}
    stated = {key_of(label) for label in schema.relabel or schema.classes or ()}
    fits = (stated and 2 * len(stated & labels.get(guess, set())) >= len(stated)) or normalise(
        guess
    ) in _OUTCOMES
    usable = (name for name in reversed(spare) if kind_of([table], name) not in ("text", "numeric id"))
    last = next(usable, spare[-1])
    if not is_axis and (fits or list(labels) == [guess] or (last == guess and not any(usable))):
        return [guess], None
    likeliest = _likeliest(list(labels), last)
    why = "y may be a coordinate" if is_axis else "no column has a name such as label or target"
    why = f"it has no header, and its columns are 1 to {len(table.header)}" if table.is_numbered else why
    could = f" The columns that could hold classes are {listing(labels, 16)}." * bool(labels)
    text = f"{table.source}: {why}, so the target would be a guess.{could} Set data.target"
    return [likeliest], Problem(text, {"target": likeliest})


def _likeliest(labels: Sequence[str], last: str) -> str:
    hints = (*USUAL_TARGETS[:-1], *_OUTCOMES, "surviv", "churn", "default", "exited", "status")
    return next((name for name in labels if any(hint in normalise(name) for hint in hints)), last)


def _spare(schema: Schema, tables: Sequence[Table], spared: Sequence[str]) -> list[str]:
    """The columns that every table has, and that have no other use. A forecast's target is among them."""
    first, is_forecast = tables[0], schema.window and schema.window.horizon
    taken = {
        first.heading(name) for name in schema.target or () if name in first or SEPARATE_TARGET not in first
    }
    taken = set() if is_forecast else taken
    taken |= {SEPARATE_TARGET, *(first.heading(name) for name in spared if name in first)}
    return _some(
        [name for name in first.headings if name not in taken and all(name in t for t in tables)], tables
    )


def _some(features: list[str], tables: Sequence[Table]) -> list[str]:
    if not features:
        first = tables[0]
        raise InputError(
            f"{first.source}: no column is left to be a feature{' at every client' * (len(tables) > 1)}; "
            f"read as {first.form}, its columns are {listing(map(quoted, first.headings))}"
        )
    return features


def _features(schema: Schema, field: Field | None, tables: Sequence[Table], spared: Sequence[str]) -> Schema:
    """The schema with the features and their categories. `field` is the model's input, if it has one yet."""
    names, stated = list(schema.features or _spare(schema, tables, spared)), dict(schema.categories or {})
    known = set(map(normalise, stated))
    kinds = {
        n: kind_of(tables, n) for n in names if normalise(n) not in known and all(n in t for t in tables)
    }
    if not field or field.dtype.startswith("float"):
        stated |= {
            name: find_categories(tables, name) for name, kind in kinds.items() if kind == "categories"
        }
    schema = replace(schema, categories=stated or None)
    if schema.features:
        return schema
    if pictures := [name for name, kind in kinds.items() if kind == "pictures"]:
        return replace(schema, features=tuple(pictures[:1]), categories=None)

    def without(*left_out: str) -> Schema:
        return replace(
            schema, features=tuple(_some([n for n in names if kinds.get(n) not in left_out], tables))
        )

    chosen = without("text", "numeric id") if {*kinds.values()} - {"text", "numeric id"} else without("text")
    if field and width_of(chosen, tables[0]) != math.prod(size or 0 for size in field.shape):
        chosen = without("text")  # the model may have been made to take the id
    if left_out := [name for name in names if name not in (chosen.features or ())]:
        log.info(
            "note: leaving out %s, like an id or free text; data.features overrides that",
            listing(left_out, 16),
        )
    return chosen


def width_of(schema: Schema, table: Table) -> int:
    """How many values the features give for one example."""
    width = sum(
        table.numbers(name, allow_empty=True)[0].size
        if table.holds_lists(name)
        else len(one_hot_names(name, schema))
        for name in schema.features or ()
    )
    return width * (schema.window.length if schema.window else 1)


def with_window(schema: Schema, field: Field) -> Schema:
    """The schema with the window and the layout that a model of sequences implies."""
    if len(field.shape) != 2 or not schema.features:
        return schema
    width = sum(len(one_hot_names(name, schema)) for name in schema.features)
    is_turned = field.shape[0] == width != field.shape[1]
    length = field.shape[is_turned] if field.shape[not is_turned] == width else None
    is_forecast = {*map(normalise, schema.features)} & {*map(normalise, schema.target or ())}
    if not schema.window and is_forecast and length:
        schema = replace(schema, window=Window(length=length))
        log.info("note: taking data.window = %d, since the target is a feature too", length)
    return (
        replace(schema, layout="channels-first")
        if schema.window and is_turned and not schema.layout
        else schema
    )
