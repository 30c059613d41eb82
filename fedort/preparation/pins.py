"""`model.inputs`: inputs that are not one for each example, such as a sample rate, a state or a cache."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fedort.config.settings.model import Pinned
from fedort.core.errors import shape_text
from fedort.graph.builder import Value, as_value, op
from fedort.graph.nodes import building
from fedort.graph.structure import data_inputs
from fedort.preparation.inputs import CUT_OFF, by_name, fixed_size, holds_numbers
from fedort.preparation.refusal import Refusal
from fedort.store.pins import PinnedInput

_CACHE = re.compile(r"past|cache", re.I)


def read_pins(values: Sequence[Value], table: Mapping[str, Pinned]) -> list[PinnedInput]:
    given = by_name(values, table, "inputs")
    batch = next((v.shape[0] for v in values if v not in given and v.shape), None)
    return [_pin(value, entry, batch) for value, entry in given.items()]


def empty_caches(values: Sequence[Value]) -> dict[str, Pinned]:
    """The entries of `model.inputs` that would leave a decoder's key-value cache empty."""
    return {
        value.name: ()
        for value in values
        if _CACHE.search(value.name) and len(value.shape or ()) > 2 and len(_free_axes(value)) > 1
    }


def apply_pins(graph: ir.Graph, pins: Sequence[PinnedInput]) -> None:
    """Turn the pinned inputs into constants, in operators that every opset has."""
    values = {value.name: value for value in data_inputs(graph)}
    pinned = [values.pop(pin.name) for pin in pins]
    for pin, value in zip(pins, pinned, strict=True):
        with building(graph, f"model.inputs for {pin.name}"):
            constant = as_value(pin.array(1).astype(value.dtype.numpy()))
            if None in pin.shape:
                batch = op.Gather(op.Shape(next(iter(values.values()))), [0])
                constant = op.Tile(
                    constant, op.Concat(*(batch if n is None else [1] for n in pin.shape), axis=0)
                )
        value.replace_all_uses_with(constant, replace_graph_outputs=True)
        graph.inputs.remove(value)
    graph.sort()


def _free_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape or ()) if fixed_size(size) is None]


def _pin(value: Value, entry: Pinned, batch: object) -> PinnedInput:
    """An input's value, from its entry in `model.inputs`.

    The entry is broadcast to the input's shape. Of the free axes that it leaves open, one is the batch.
    """
    place = f"model.inputs: {value.name}"
    if not holds_numbers(value):
        raise Refusal(f"{place} is not a tensor of numbers; {CUT_OFF}")
    try:
        array = np.array(entry, np.float64)
    except (ValueError, TypeError):
        raise Refusal(f"{place} must be a number, or lists of numbers that are equally long") from None
    with np.errstate(all="ignore"):
        typed = array.astype(value.dtype.numpy())
    if not np.isfinite(array).all() or not np.allclose(
        typed, array, rtol=1e-2 * value.dtype.is_floating_point()
    ):
        raise Refusal(f"{place} holds {typed.dtype.name} values; give it one of those")

    declared = list(array.shape if value.shape is None else value.shape)
    first_given = len(declared) - (array.ndim if array.size else 0)
    open_axes = [axis for axis in _free_axes(value) if axis < first_given]
    named = [
        a for a in open_axes if declared[a] == batch != ir.SymbolicDim(None) or "batch" in str(declared[a])
    ]
    batch_axis = None if fixed_size(batch) else next(iter(named or open_axes), None)
    # What is still open is empty under [], and has one element under a number.
    sizes = [*[min(array.size, 1)] * first_given, *array.shape][: len(declared)]
    shape = tuple(None if a == batch_axis else fixed_size(n) or sizes[a] for a, n in enumerate(declared))
    try:
        pin = PinnedInput(value.name, typed.tolist(), shape)
        pin.array(1)
    except ValueError:
        raise Refusal(
            f"{place} has shape {shape_text(declared)}, which values of shape {shape_text(array.shape)} do "
            "not fill; give one number for all of it, or [] if an axis can be empty"
        ) from None
    return pin
