"""A trained model as the user names it: a run's folder, or an ONNX file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from fedort.config import validation
from fedort.config.experiment import Experiment
from fedort.config.overrides import overridden
from fedort.config.settings import PLAIN, Schema, TextFormat
from fedort.core.errors import InputError
from fedort.store.export import trained_model
from fedort.store.onnx_files import SplitModel, read_onnx
from fedort.store.pins import recorded_pins
from fedort.store.run import RoundChoice, Run, read_bundle, read_schema
from fedort.store.schemas import SchemaRecord, read_record

Trained = Run | str | os.PathLike[str]


def as_run(source: Trained, round: RoundChoice, client: str | None) -> Run | None:
    """The run, unless the source is a file."""
    if isinstance(source, Run) or Path(source).is_dir():
        return source if isinstance(source, Run) else Run(source)
    if round is not None or client is not None:
        raise InputError(f"{os.fspath(source)}: a round or a client is chosen in a run, not in an ONNX file")
    return None


def exported(source: Trained, round: RoundChoice, client: str | None) -> tuple[SplitModel, SchemaRecord]:
    """The model with its weights, and what it records about its data."""
    if run := as_run(source, round, client):
        bundle, saved = read_bundle(run.folder), format_of(run)
        model = trained_model(
            bundle, bundle.manifest.join(run.weights(round, client=client)), read_schema(run.folder), saved
        )
    else:
        model = read_onnx(Path(str(source)))[0]
    return model, read_record(model.proto, str(source))


def model_table(
    source: Trained, round: RoundChoice, client: str | None, scratch: Path
) -> tuple[dict[str, Any], SchemaRecord]:
    """The [model] table with which a trained model is scored as it was trained, and its record."""
    model, record = exported(source, round, client)
    if as_run(source, round, client):
        model.save(path := scratch / "model.onnx")
    else:
        path = Path(str(source))
    pins = {pin.name: pin.values for pin in recorded_pins(model.proto, str(source))}
    table: dict[str, Any] = {
        "path": os.fspath(path),
        "loss": record.loss,
        "class_axis": record.class_axis,
        "inputs": pins or None,
    }
    if record.shape and None not in record.shape and len(model.proto.graph.input) == 1:
        table["input_shape"] = record.shape
    return table, record


def evaluation_of(source: Trained, experiment: Experiment, scratch: Path) -> Experiment:
    """An experiment that only has this one's sites score a trained model, on all their data or their tests.

    The model keeps the schema that it was trained with, means and classes included.
    """
    table, record = model_table(source, None, None, scratch)
    given, schema = experiment.to_dict(), record.schema
    data = given["data"] | {"holdout": 0.0, "augment": []}
    if schema != PLAIN:
        measured = {"standardize": "site" if schema.standardize == "site" else False}
        data |= validation.plain(schema) | measured | {"tokenizer": data["tokenizer"]}
    table |= {"loss": record.loss or given["model"]["loss"]}
    evaluation = given["evaluation"] | {"only": True, "initial": False, "unseen_clients": None}
    secure = {key: given["privacy"][key] for key in ("secure_aggregation", "max_dropout", "max_colluding")}
    kept = {key: given[key] for key in ("seed", "round", "server")}
    return Experiment.from_dict(
        kept | {"rounds": 1, "model": table, "data": data, "evaluation": evaluation, "privacy": secure}
    )


def format_of(run: Run) -> TextFormat:
    return msgspec.convert(
        {key: run.experiment["data"].get(key) for key in TextFormat.__struct_fields__}, TextFormat
    )


def with_keys(schema: Schema, saved: TextFormat, overrides: Mapping[str, Any]) -> tuple[Schema, TextFormat]:
    """The schema and the format, with the `data.` keys among the overrides."""
    for key in overrides:
        table, _, name = key.partition(".")
        is_known = name.partition(".")[0] in (*Schema.__struct_fields__, *TextFormat.__struct_fields__)
        if not (table == "model" or (table == "data" and is_known)):
            raise InputError(
                f"{key} cannot be set here; only the keys of [model], the schema and a table's format can"
            )
    keys = overridden({"data": validation.plain(schema) | validation.plain(saved)}, overrides)["data"]
    stated = {key: keys.pop(key) for key in TextFormat.__struct_fields__}
    return validation.convert(keys, Schema, "data"), validation.convert(stated, TextFormat, "data")
