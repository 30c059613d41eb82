"""The schema in an exported model's metadata, where any ONNX reader can find it."""

import msgspec
import onnx

from fedort.config.settings import PLAIN, Schema
from fedort.core.errors import InputError

KEY = "fedort.schema"
FORMAT = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    schema: Schema = PLAIN
    shape: tuple[int | None, ...] | None = None  # of the first input, which the graph may leave free


def write_record(model: onnx.ModelProto, record: Record) -> None:
    """A record from an earlier training of this graph no longer holds, so it goes."""
    others = {entry.key: entry.value for entry in model.metadata_props if entry.key != KEY}
    ours = {} if record.schema == PLAIN else {KEY: msgspec.json.encode(record).decode()}
    onnx.helper.set_model_props(model, others | ours)


def read_record(model: onnx.ModelProto, source: str) -> Record:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "{}")
    try:
        record = msgspec.json.decode(text, type=Record)
        if record.format != FORMAT or record.schema.awaits_statistics:
            raise msgspec.DecodeError(f"it has format {record.format}, or lacks its statistics")
    except msgspec.DecodeError as error:
        raise InputError(f"{source}: this fedort cannot read its {KEY} ({error}); upgrade fedort") from None
    return record
