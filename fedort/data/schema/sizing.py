"""Sizes the built-in `mlp` and `linear` to the data: their input, their outputs and their loss."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedort.config.experiment import Experiment
from fedort.config.settings import BUILTIN_DATA, Loss, ModelSettings, Schema
from fedort.config.settings.model import REGRESSIONS
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.examples import Examples
from fedort.data.formats.pictures import PictureExamples
from fedort.data.formats.tables.table import USUAL_TARGETS, Table
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.names import normalise
from fedort.data.schema.columns import FEW_LABELS, kind_of, one_hot_names, quantities
from fedort.data.schema.conform import is_one_hot
from fedort.data.schema.infer_columns import width_of
from fedort.data.schema.infer_schema import infer, infer_classes, tables_of
from fedort.data.schema.labels import is_missing, key_of, number_of
from fedort.data.schema.problems import all_problems

log = logging.getLogger(__name__)

SIZED_MODELS = ("mlp", "linear")
# What sizing may set. A resumed run takes these from its first start.
SIZED_KEYS = {
    "model": ("input_shape", "classes", "loss"),
    "data": ("target", "features", "categories", "classes", "window", "standardize", "standardize_target"),
}
_PICTURE = (1, 28, 28)  # the input of a model that is not sized
_MAX_CLASSES = 10_000
_LARGE = 1000  # a target beyond this makes SGD diverge, unless it is standardized

Shape = tuple[int, ...]


def needs_data(experiment: Experiment) -> bool:
    """Whether anything about the model is left for the data to decide."""
    model, data = experiment.model, experiment.data
    if model.name not in SIZED_MODELS or (data.train or data.test) in BUILTIN_DATA:
        return False
    return not (model.input_shape and model.classes) or _loss_kind(model) in REGRESSIONS


def size_model(
    experiment: Experiment, train: Sequence[Examples], test: Examples | None, is_sample: bool
) -> Experiment:
    """The experiment with a model that fits the data.

    With `is_sample`, other clients may have other labels.
    """
    model, data, sources = experiment.model, experiment.data, [test, *train] if test else list(train)
    schema, tables = data.schema, tables_of(sources)
    if tables:
        if _loss_kind(model) == "cox" and not schema.target:
            raise InputError(
                'the loss is Cox\'s, so name its two columns, as in data.target = ["time", "event"]'
            )
        is_open = not model.input_shape and not _may_be_pixels(model, tables[0])
        owner = data.partition.column
        with_model = (
            infer(schema, (), train, test, owner, is_open=True)
            if is_open
            else _quietly(schema, train, test, owner)
        )
        shape = _table_shape(with_model, tables) if is_open else None
        schema = with_model if is_open else replace(schema, target=with_model.target)
        labelled = with_model
    else:
        peeked = next(filter(None, (examples.peek(schema) for examples in sources)), None)
        shape, labelled = peeked[0] if peeked else _stated_shape(schema, sources), schema
        shape = None if shape and _is_picture(model, shape) else shape
    shape = None if model.input_shape else shape

    with all_problems(tables, labelled, ()):
        kind, outputs, largest = _task(model, labelled, sources, shape is not None, is_sample and not test)
    if shape and not (outputs or model.classes):
        raise InputError(
            "the data at hand does not show the model's outputs; name the classes in data.classes, "
            'or set model.classes, or model.loss = "mse" for a quantity'
        )
    loss = model.loss or (None if kind == "cross-entropy" else (Loss(kind=kind),))
    sized = replace(
        model, input_shape=model.input_shape or shape, classes=model.classes or outputs, loss=loss
    )
    if sized != model:
        log.info(
            "note: taking model.input_shape = %s, classes = %s and loss = %s",
            list(sized.input_shape or _PICTURE),
            sized.classes,
            f'"{kind}"',
        )
    if shape and not (test or data.holdout or data.site_test or experiment.evaluation.unseen_clients):
        log.info("note: no data judges the model; data.holdout = 0.2 would keep a fifth for that")
    keys: dict[str, Any] = {
        key: getattr(schema, key) for key in ("target", "features", "categories", "window")
    }
    keys |= _standardizing(experiment, shape is not None, kind in REGRESSIONS, largest)
    return replace(experiment, model=sized, data=replace(data, **keys))


def with_classes(experiment: Experiment, train: Sequence[Examples]) -> Experiment:
    """A sized experiment with its classes' names, for a server that will not read `train` again."""
    model, data = experiment.model, experiment.data
    count = 2 if (_loss_kind(model), model.classes) == ("bce", 1) else model.classes
    is_single = _loss_kind(model) in (None, "cross-entropy", "focal") or count != model.classes
    if data.classes or not (train and count and is_single):
        return experiment
    return replace(experiment, data=replace(data, classes=infer_classes(data.schema, count, train)))


def from_columns(experiment: Experiment) -> Experiment:
    """The experiment with the target and the features that `data.columns` implies, if no table is here."""
    data = experiment.data
    if not data.columns or data.features:
        return experiment
    usual = [name for name in data.columns if normalise(name) in USUAL_TARGETS]
    target = data.target or tuple(usual[:1] or data.columns[-1:])
    taken = set(map(normalise, (*target, *data.ignore)))
    features = tuple(name for name in data.columns if normalise(name) not in taken)
    return replace(experiment, data=replace(data, target=target, features=features or None))


def _quietly(schema: Schema, train: Sequence[Examples], test: Examples | None, owner: str | None) -> Schema:
    """Only the target. The model's size will help to choose the features."""
    return replace(infer(schema, (), train, test, owner), features=schema.features)


def _loss_kind(model: ModelSettings) -> str | None:
    return model.loss[0].kind if model.loss else None


def _may_be_pixels(model: ModelSettings, table: Table) -> bool:
    """Whether a table seems to hold the pixels of the picture that `mlp` takes unless it is sized."""
    spare = len(table.headings) - math.prod(_PICTURE)
    lists = (table.numbers(name)[0].size for name in table.headings[:8] if table.holds_lists(name))
    return model.name == "mlp" and (1 <= spare <= 3 or math.prod(_PICTURE) in lists)


def _is_picture(model: ModelSettings, shape: Shape) -> bool:
    return model.name == "mlp" and [size for size in shape if size > 1] == [28, 28]


def _table_shape(schema: Schema, tables: Sequence[Table]) -> Shape | None:
    assert schema.features
    if schema.features[0] in tables[0] and kind_of(tables[:1], schema.features[0]) == "pictures":
        return (3, *(schema.image_size * 2)[:2]) if schema.image_size else None
    with all_problems(tables, schema, ()):
        width = width_of(schema, tables[0])
    return (schema.window.length, width // schema.window.length) if schema.window else (width,)


def _stated_shape(schema: Schema, sources: Sequence[Examples]) -> Shape | None:
    """The shape that the schema alone gives, where there is no table to look at."""
    if any(isinstance(examples, PictureExamples) for examples in sources) or not schema.features:
        return None
    width = sum(len(one_hot_names(name, schema)) for name in schema.features)
    if width in (1, math.prod(_PICTURE)):  # one column may hold a whole picture
        return None
    return (schema.window.length, width) if schema.window else (width,)


def _task(
    model: ModelSettings, schema: Schema, sources: Sequence[Examples], is_new: bool, is_sample: bool
) -> tuple[str, int | None, float]:
    """The kind of loss, the number of outputs, and the size of the largest target."""
    kind, steps = _loss_kind(model), schema.window.steps if schema.window else 1
    if kind == "cox":
        return kind, 1, 0
    if (rows := _target_rows(schema, sources)) is not None:
        is_flags = bool(np.isin(rows, (0, 1)).all())
        guess = "mse" if not is_flags else "cross-entropy" if is_one_hot(rows) else "bce"
        kind = kind or (guess if is_new or not model.classes else "cross-entropy")
        return kind, rows.shape[1] * steps, float(np.abs(rows).max(initial=0))
    values = [quantities(table, name, schema) for table in tables_of(sources) for name in schema.target or ()]
    is_wanted = kind in REGRESSIONS or not (kind or (model.classes or 1) > 1)
    if is_wanted and len(found := [part for part in values if part is not None]) == len(sources) > 0:
        return kind or "mse", steps, max(float(np.nanmax(np.abs(part))) for part in found)
    columns = [(examples, labels) for examples in sources if (labels := examples.labels(schema, ()))]
    names = {key_of(name) for _, labels in columns for name in labels.names if not is_missing(name)}
    numbers = [number for name in names if (number := number_of(name)) is not None]
    examples = sum(len(labels.codes) for _, labels in columns)
    is_quantity = bool(names) and len(numbers) > 0.9 * len(names) and not _are_classes(numbers, examples)
    if kind in REGRESSIONS or (not kind and is_quantity and not (schema.classes or (model.classes or 1) > 1)):
        return kind or "mse", len(schema.target or "y") * steps, max(map(abs, numbers), default=0)
    if kind == "bce":
        return kind, len(schema.target or "y"), 0
    count = len(schema.classes or (() if is_sample else names))
    are_numbered = (
        numbers and len(numbers) == len(names) and all(isinstance(n, int) and n >= 0 for n in numbers)
    )
    if count and are_numbered and not schema.classes:
        is_table = all(isinstance(examples, TableExamples) for examples, _ in columns)
        has_gaps = min(numbers) == 0 and max(numbers) < 2 * count  # a class that has no example here
        count = int(max(numbers)) + 1 if has_gaps or not is_table else count
    if count > _MAX_CLASSES or count == 1:
        cause = (
            "only one label, so there is nothing to learn" if count == 1 else f"{count:,} labels, like an id"
        )
        raise InputError(f"{sources[0].source}: the target has {cause}; set data.target, or data.classes")
    if len(names) > max(FEW_LABELS, examples / 2):
        log.warning(
            "the target has %d labels among %d examples, like an id; see data.target", len(names), examples
        )
    return kind or "cross-entropy", count or None, 0


def _target_rows(schema: Schema, sources: Sequence[Examples]) -> Array | None:
    """The targets, if an example has several."""
    parts = []
    for examples in sources:
        if isinstance(examples, TableExamples) and (names := schema.target or ()):
            table = examples.table
            if len(names) > 1 or (names[0] in table and table.holds_lists(names[0])):
                columns = [table.numbers(name, allow_empty=True).reshape(len(table), -1) for name in names]
                parts.append(np.concatenate(columns, axis=1))
        elif (peeked := examples.peek(schema)) and peeked[1].dtype.kind in "biuf" and peeked[1][:1].size > 1:
            parts.append(peeked[1].reshape(len(peeked[1]), -1).astype(float))
    if len({part.shape[1] for part in parts}) != 1:
        return None
    rows: Array = np.concatenate(parts)
    return np.asarray(rows[~np.isnan(rows).any(axis=1)])


def _are_classes(numbers: Sequence[float], examples: int) -> bool:
    """Whether distinct numbers look like classes: whole, recurring, and few or counted from 0."""
    if any(isinstance(number, float) for number in numbers) or len(numbers) > max(2, examples / 2):
        return False
    return len(numbers) <= FEW_LABELS or (min(numbers) == 0 and max(numbers) < 1.05 * len(numbers))


def _standardizing(
    experiment: Experiment, is_new: bool, is_regression: bool, largest: float
) -> dict[str, bool]:
    data, wanted = experiment.data, {}
    if is_new and data.standardize is None and not (data.scale or data.mean or data.std):
        wanted["standardize"] = True
    is_scaled = data.standardize_target is not None or data.target_mean or data.target_std
    if is_regression and not is_scaled and (is_new or largest > _LARGE):
        wanted["standardize_target"] = True
    if wanted and experiment.privacy.clip and not experiment.privacy.statistics:
        log.warning(
            "differential privacy keeps the data from being standardized; set privacy.statistics, or "
            "give data.mean and data.std, and for a quantity data.target_mean and data.target_std"
        )
        return {}
    if wanted:
        log.info("note: taking %s", " and ".join(f"data.{key} = true" for key in wanted))
    return wanted
