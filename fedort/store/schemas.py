"""The schema in an exported model's metadata, where any ONNX reader can find it."""

import msgspec
import onnx

from fedort.config.settings import PLAIN, Schema
from fedort.core.errors import InputError

KEY = "fedort.schema"
FORMAT = 1


class SchemaRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What an exported model says about the data that it expects."""

    format: int = FORMAT
    schema: Schema = PLAIN
    shape: tuple[int | None, ...] | None = None  # of the first input, which the graph may leave free


def write_record(model: onnx.ModelProto, record: SchemaRecord) -> None:
    """Store the record in a model's metadata, in place of that of any earlier training."""
    others = {entry.key: entry.value for entry in model.metadata_props if entry.key != KEY}
    ours = {} if record.schema == PLAIN else {KEY: msgspec.json.encode(record).decode()}
    onnx.helper.set_model_props(model, others | ours)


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
