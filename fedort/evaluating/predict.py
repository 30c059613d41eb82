"""`predict`, which writes a trained model's predictions to a CSV file."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import Schema, Window
from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.csv_files import write_rows
from fedort.core.errors import InputError, listing
from fedort.core.signature import Prediction
from fedort.data.examples import Examples
from fedort.data.formats.folders import holds_clients
from fedort.data.formats.pictures import PictureExamples
from fedort.data.formats.tables import windows
from fedort.data.formats.tables.table import Table
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.names import normalise
from fedort.data.queries import for_every_row, read_unlabelled
from fedort.data.schema.columns import kind_of
from fedort.data.sources import Source, read_sites
from fedort.engine.predictor import Predictor
from fedort.evaluating.trained import Trained, exported, with_keys
from fedort.metrics.predictions import Predictions, as_rows
from fedort.store.run import RoundChoice
from fedort.store.schemas import write_record

log = logging.getLogger(__name__)

Columns = list[tuple[str, Sequence[object]]]

_MOST_VALUES = 10_000  # for one example


@checked
def predict(
    model: Trained,
    data: Source,
    output: str | os.PathLike[str],
    *,
    round: RoundChoice = None,
    client: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "cpu",
) -> Path:
    """Write a row for each example, with its prediction and each class's probability.

    The data needs no labels.
    A table's other columns, such as an id or the label, are copied beside them.
    """
    target = Path(output)
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise InputError(f"{target}: predictions are one file, whose name ends in .csv")
    if isinstance(data, str | os.PathLike) and target.resolve() == Path(data).resolve():
        raise InputError(f"{target}: that is the data itself; name another file")
    graph, record = exported(model, round, client)
    schema, saved = with_keys(record.schema, record.layout, overrides or {})
    write_record(graph.proto, replace(record, schema=schema))
    if (what := record.prediction) and what.is_dense:
        raise InputError(
            "the model predicts a whole sequence or picture, which no row can hold; use fedort.Predictor"
        )
    predictor, parts = Predictor(graph.whole(), provider=device), list[Columns]()
    is_sites = isinstance(data, str | os.PathLike) and holds_clients(Path(data))
    for site, examples in (
        read_sites(Path(str(data)), saved, "test") if is_sites else {"": read_unlabelled(data, schema, saved)}
    ).items():
        outputs = np.concatenate([_chosen(batch, what) for batch in predictor.batches(examples)])
        if outputs[0].size > _MOST_VALUES:
            raise InputError(
                f"the model gives {outputs[0].size:,} values for each example; use fedort.Predictor"
            )
        for note in examples.notes(for_every_row(schema), ()) if isinstance(examples, TableExamples) else ():
            log.info("note: %s: %s", examples.source, note)
        columns: Columns = [("site", [site] * len(outputs))] if is_sites else []
        parts.append(
            columns + _identifying(examples, schema, len(outputs)) + _predicted(outputs, what, schema)
        )
    if is_sites:  # which may differ in the columns that are copied
        named = [dict(part) for part in parts]
        parts = [[(name, own[name]) for name in named[0] if all(name in n for n in named)] for own in named]
    rows = (row for part in parts for row in zip(*(cells for _, cells in part), strict=True))
    write_rows(target, [name for name, _ in parts[0]], rows)
    return target


def _chosen(outputs: Mapping[str, Any], what: Prediction | None) -> Array:
    # scikit-learn's exports give their probabilities as a dict for each example.
    arrays = {
        n: np.array([[*row.values()] for row in x]) if isinstance(x, list) else x for n, x in outputs.items()
    }
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    if what and what.output in arrays:
        return np.asarray(arrays[what.output])
    if what or len(floats) != 1:
        raise InputError(
            f"none of the model's outputs ({listing(arrays)}) is known to hold its scores; use "
            "fedort.Predictor"
        )
    return np.asarray(arrays[floats[0]])


def _identifying(examples: Examples, schema: Schema, count: int) -> Columns:
    if isinstance(examples, PictureExamples):
        return [("file", [str(path) for path in examples.paths])]
    if not isinstance(examples, TableExamples):
        return [("row", range(count))]
    table, rows = examples.table, examples.rows(for_every_row(schema)).tolist()
    features = {table.heading(name) for name in schema.features or () if kind_of([table], name) != "pictures"}
    others = [name for name in table.headings if name not in features and table.headings.count(name) == 1]
    if schema.window and schema.window.horizon:
        return _forecast_rows(table, rows, [*others, *(schema.target or ())], schema.window)
    copied = ((name, table.text(name)) for name in others)
    return [
        ("row", [table.row_number(row) for row in rows]),
        *((n, [cells[r] for r in rows]) for n, cells in copied),
    ]


def _forecast_rows(table: Table, lasts: Sequence[int], names: Sequence[str], window: Window) -> Columns:
    """The cells of the row that each window predicts. Beyond a series' end, only the series is known."""
    ahead = windows.rows_ahead(table, window)
    columns: Columns = [
        ("row", [table.row_number(ahead[last]) if last in ahead else "" for last in lasts]),
        ("from_row", [table.row_number(last) for last in lasts]),
    ]
    for name in dict.fromkeys(table.heading(name) for name in names if name in table):
        cells, is_series = table.text(name), normalise(name) == normalise(window.series or "")
        columns += [(name, [cells[ahead[at]] if at in ahead else cells[at] * is_series for at in lasts])]
    return columns


def _predicted(outputs: Array, what: Prediction | None, schema: Schema) -> Columns:
    def named(prefix: str, names: Sequence[object] | None, values: Array) -> Columns:
        names = names if names and len(names) == values.shape[1] else range(values.shape[1])
        cells = values.astype(np.float32).astype(str) if values.dtype.kind == "f" else values
        return [(f"{prefix}_{name}", column.tolist()) for name, column in zip(names, cells.T, strict=True)]

    if what is None:
        return named("output", schema.classes, outputs.reshape(len(outputs), -1))
    if what.through:  # back to logits
        p = np.clip(outputs.astype(float), 1e-38, 1 - 1e-16)
        outputs = np.log(p) - (np.log1p(-p) if what.through == "Sigmoid" else 0)
    values = Predictions(what.kind, as_rows(what, outputs), np.empty(0)).outputs
    if what.kind == "classes":
        classes = schema.classes or range(what.count)
        return [
            ("prediction", [str(classes[at]) for at in values.argmax(1)]),
            *named("probability", classes, values),
        ]
    if what.kind == "labels":
        return named("prediction", schema.target, (values > 0.5).astype(int)) + named(
            "probability", schema.target, values
        )
    columns = named("prediction", schema.target, values)
    return columns if len(columns) > 1 else [("risk" if what.kind == "risk" else "prediction", columns[0][1])]
