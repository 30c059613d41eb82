"""The schema in an exported model's metadata, where any ONNX reader can find it."""

from typing import Any

import msgspec
import onnx

from fedort.config.settings import DETECTED, PLAIN, Schema, TextFormat
from fedort.core.errors import InputError
from fedort.core.signature import Prediction

KEY = "fedort.schema"
FORMAT = 1


class SchemaRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What an exported model says about the data that it expects."""

    format: int = FORMAT
    schema: Schema = PLAIN
    shape: tuple[int | None, ...] | None = None  # of the first input, which the graph may leave free
    layout: TextFormat = DETECTED  # the header and the columns of its tables
    prediction: Prediction | None = None
    class_axis: int | None = None
    loss: list[dict[str, Any]] | None = None  # its terms, if they are all built in


def write_record(model: onnx.ModelProto, record: SchemaRecord) -> None:
    """Store the record in a model's metadata, in place of that of any earlier training."""
    others = {entry.key: entry.value for entry in model.metadata_props if entry.key != KEY}
    onnx.helper.set_model_props(model, others | {KEY: msgspec.json.encode(record).decode()})


def read_record(model: onnx.ModelProto, source: str) -> SchemaRecord:
    """The record in a model's metadata, or a plain one if it has none."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "{}")
    try:
        record = msgspec.json.decode(text, type=SchemaRecord)
        if record.format != FORMAT or record.schema.awaits_statistics:
            raise msgspec.DecodeError(f"it has format {record.format}, or lacks its statistics")
    except msgspec.DecodeError as error:
        raise InputError(f"{source}: this fedort cannot read its {KEY} ({error}); upgrade fedort") from None
    return record
