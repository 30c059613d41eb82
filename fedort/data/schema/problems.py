"""Finds all of the tables' problems once one has shown, and the lines of TOML that mend them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedort.config.settings import Schema
from fedort.core.errors import InputError, SeveralErrors, listing
from fedort.core.signature import Signature
from fedort.data.formats.tables.table import Table
from fedort.data.names import quoted
from fedort.data.schema.columns import categories_of, column_labels, find_categories, kind_of
from fedort.data.schema.labels import class_count, in_order, is_missing, misspelt, number_of

_MOST_SHOWN = 20


@dataclass(frozen=True)
class Problem:
    text: str
    keys: dict[str, Any] = field(default_factory=dict)  # of [data], that mend it


@contextmanager
def all_problems(tables: Sequence[Table], schema: Schema, signature: Signature) -> Iterator[None]:
    """Turn an error into a list of everything that is wrong with these tables, if there is more."""
    try:
        yield
    except InputError as error:
        problems = find_problems(tables, schema, signature)
        if len(problems) > 1 or any("header" in problem.keys for problem in problems):
            raise as_error(problems, schema) from None
        if problems and problems[0].keys and "data." not in str(error):
            way = ", ".join(f"data.{key} = {toml(value)}" for key, value in problems[0].keys.items())
            raise InputError(f"{error}; correct that, or set {way}") from None
        raise


def find_problems(tables: Sequence[Table], schema: Schema, signature: Signature) -> list[Problem]:
    problems, count = [], next(filter(None, map(class_count, signature)), None)
    for table in tables:
        gaps, found = Counter[str](), list[Problem]()
        for name in dict.fromkeys((*(schema.features or ()), *(schema.target or ()))):
            try:
                found += _in_column(table, name, schema, count, gaps)
            except InputError as error:  # the column is absent
                found.append(Problem(str(error)))
        if (gaps := +gaps) and schema.missing == "refuse":
            where = listing((f"{name} ({cells:,})" for name, cells in gaps.items()), 16)
            way = "mean" if gaps.keys() - set(schema.target or ()) else "drop"
            found.append(Problem(f"{table.source}: cells are empty or missing in {where}", {"missing": way}))
        problems += _second_header(table, found) or found
    return problems + _misspelt_labels(tables, schema)


def _misspelt_labels(tables: Sequence[Table], schema: Schema) -> list[Problem]:
    if not schema.target or len(schema.target) > 1 or schema.relabel:
        return []
    name = schema.target[0]
    having = [table for table in tables if name in table and kind_of([table], name) == "categories"]
    twins = misspelt(cell for table in having for cell in table.text(name))
    text = f"column {name} spells some labels in two ways, as in {listing(map(quoted, twins), 3)}"
    return [Problem(text, {"relabel": twins})] if twins else []


def as_error(problems: Sequence[Problem], schema: Schema) -> SeveralErrors:
    keys: dict[str, Any] = {}
    for key, value in (pair for problem in problems for pair in problem.keys.items()):
        if key == "categories":
            value = keys.get(key, schema.categories or {}) | value
        elif key in ("ignore", "classes"):
            value = list(dict.fromkeys([*keys.get(key, getattr(schema, key) or ()), *value]))
        keys[key] = "mean" if key == "missing" and keys.get(key) == "mean" else value
    lines = [
        f"the data has {len(problems)} problem{'s' * (len(problems) > 1)}:",
        *(f"  - {p.text}" for p in problems[:_MOST_SHOWN]),
    ]
    lines += [f"  - and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
    if keys:
        mended = "them" if all(problem.keys for problem in problems) else "what is not a fault in a file"
        lines += [f"These lines in the experiment's [data] table mend {mended}:"]
        lines += [f"{key} = {toml(value)}" for key, value in keys.items()]
    return SeveralErrors(*lines)


def toml(value: Any) -> str:
    """A value as it is typed in an experiment file."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml(key)} = {toml(entry)}" for key, entry in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _in_column(
    table: Table, name: str, schema: Schema, count: int | None, gaps: Counter[str]
) -> list[Problem]:
    is_label = schema.target == (name,) and bool(
        count or schema.classes or kind_of([table], name) == "categories"
    )
    options = schema.classes or () if is_label else categories_of(table, name, schema)
    if is_label or options:
        words = column_labels(table, name).relabelled(schema.relabel if is_label else None)
        gaps[name] += int(words.missing(options).sum())
        known = options or range(count or 0)
        strange = {
            word for word, at in zip(words.names, words.find(known, missing=-1), strict=True) if at is None
        }
        if not (strange and known and (is_label or schema.unseen == "refuse")):
            return []
        what = f"{table.source}: column {name} has {listing(map(quoted, in_order(strange)))}"
        if is_label:
            return [Problem(f"{what}, and the classes are {listing(known)}; data.relabel can merge labels")]
        return [Problem(f"{what}, outside its categories", {"unseen": "zeros"})]
    if (kind := kind_of([table], name)) == "pictures":
        return []
    try:
        gaps[name] += int(np.isnan(table.numbers(name, allow_empty=True)).sum())
        return []
    except InputError as error:
        cells = table.text(name)
        gaps[name] += sum(map(is_missing, cells))
        if name in (schema.target or ()):
            return [Problem(str(error))]
        if kind == "categories":
            return [
                Problem(
                    f"{error}, and the column holds text",
                    {"categories": {name: find_categories([table], name)}},
                )
            ]
        wrong = sum(
            times
            for cell, times in Counter(cells).items()
            if not is_missing(cell) and number_of(cell) is None
        )
        more = f", nor are {wrong - 1:,} more cells" * (wrong > 1)
        return [Problem(f"{error}{more}; correct that, or leave the column out", {"ignore": [name]})]


def _second_header(table: Table, found: Sequence[Problem]) -> list[Problem]:
    """One problem in place of many, if they all come from a first row that holds more names."""
    row = table.row_number(0) if len(table) else 0
    if 2 * sum(f": row {row}, column " in problem.text for problem in found) <= max(len(table.headings), 2):
        return []
    text = f"{table.source}: row {row} holds words where the rows below have numbers, like a second header"
    return [Problem(text, {"header": row})]
