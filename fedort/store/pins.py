"""The values that a model's pinned inputs had in training, kept in an exported model's metadata."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import onnx

from fedort.core.arrays import Array
from fedort.core.errors import InputError

KEY = "fedort.inputs"


class PinnedInput(msgspec.Struct, frozen=True):
    """An input that has the same value for every example."""

    name: str
    values: Any  # a number or nested lists, to be broadcast
    shape: tuple[int | None, ...]  # None stands for the batch

    def array(self, batch: int) -> Array:
        shape = tuple(batch if size is None else size for size in self.shape)
        return np.zeros(shape) if 0 in shape else np.broadcast_to(self.values, shape)


def record_pins(metadata: dict[str, str], pins: Sequence[PinnedInput]) -> None:
    """Store the pinned inputs in a model's metadata, in place of those of any earlier training."""
    metadata.pop(KEY, None)
    if pins:
        metadata[KEY] = msgspec.json.encode(pins).decode()


def recorded_pins(model: onnx.ModelProto, source: str) -> list[PinnedInput]:
    """The pinned inputs that a model's metadata holds."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "[]")
    try:
        return msgspec.json.decode(text, type=list[PinnedInput])
    except msgspec.DecodeError as error:
        raise InputError(f"{source}: this fedort cannot read its {KEY} ({error}); upgrade fedort") from None
