"""What a model's inputs take from each example of the data."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

import onnx_ir as ir

from fedort.config.settings.model import InputShape, Pinned
from fedort.core.errors import listing, shape_text, suggestion
from fedort.core.signature import Field
from fedort.graph.builder import Value
from fedort.graph.nodes import attribute
from fedort.graph.structure import REARRANGEMENTS, literal
from fedort.preparation.refusal import Refusal

T = TypeVar("T")

CUT_OFF = "export the model without its preprocessing, or cut that off with onnx.utils.extract_model"

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


@dataclass(frozen=True)
class Inputs:
    """The inputs that come from the data, and the batch size if the exporter fixed it."""

    fields: tuple[Field, ...]
    fixed_batch: int | None
    padding: dict[str, float]  # what to pad with, for the inputs that may hold tokens, a mask or a length


def read_inputs(
    values: Sequence[Value], input_shape: InputShape | None, pinned: Mapping[str, Pinned]
) -> Inputs:
    """Describe the inputs, after giving them their shapes.

    `values` are the inputs that come from the data, and `pinned` is `model.inputs`.
    """
    if not values:
        raise Refusal(
            "it has no input to feed data to; export it with one, and leave that out of model.inputs"
        )
    shapes = input_shape if isinstance(input_shape, Mapping) else {"*": input_shape}
    for value, shape in by_name(values, shapes, "input_shape").items():
        # Beside other inputs, a scalar is a setting, and the list is not meant for it.
        is_setting = len(values) > 1 and value.shape == () and not isinstance(input_shape, Mapping)
        if shape is not None and not is_setting:
            _declare_shape(value, shape, among_others=len(values) > 1)
    _require_batch_first(values, pinned)
    fields = tuple(field_of(value) for value in values)
    batches = {value.name: fixed_size(value.shape[0]) for value in values}
    if len(fixed := set(batches.values()) - {None}) > 1:
        sizes = listing(f"{name} has {size}" for name, size in batches.items())
        raise Refusal(
            f"the first axis of every input must be the batch, but their sizes differ: {sizes}. "
            "Pin those that are not one for each example with model.inputs"
        )
    padding = {value.name: found for value in values if (found := _padding(value)) is not None}
    return Inputs(fields, fixed.pop() if fixed else None, padding)


def by_name(values: Sequence[Value], table: Mapping[str, T], key: str) -> dict[Value, T]:
    """What a table of names or globs gives each input. A later entry wins."""
    chosen: dict[Value, T] = {}
    for glob, entry in table.items():
        if not (found := [v for v in values if v.name == glob or fnmatchcase(v.name, glob)]):
            raise Refusal(
                f"model.{key}: {glob} matches no input; {suggestion(glob, (v.name for v in values))}"
            )
        chosen |= dict.fromkeys(found, entry)
    return chosen


def field_of(value: Value, target: bool = False) -> Field:
    """What the data must hold for this input."""
    if not holds_numbers(value):
        raise Refusal(f"input {value.name} is not a tensor of numbers; {CUT_OFF}")
    if value.shape is None:
        raise Refusal(f"input {value.name} declares no shape; give one example's as model.input_shape")
    if _batch_is_not_first(value):
        raise Refusal(
            f"input {value.name} has shape {shape_text(value.shape)}; export it with the batch first"
        )
    rows = _table_size(value)
    shape = tuple(fixed_size(size) for size in list(value.shape)[1:])
    return Field(value.name, value.dtype.numpy().name, shape, target, rows and 0, rows and rows - 1)


def holds_numbers(value: Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING


def fixed_size(size: object) -> int | None:
    return size if isinstance(size, int) and size > 0 else None


def _declare_shape(value: Value, shape: tuple[int, ...], among_others: bool) -> None:
    declared = list(value.shape or [None] * (1 + len(shape)))
    if len(declared) != 1 + len(shape) or any(
        fixed_size(size) not in (None, given) for size, given in zip(declared[1:], shape, strict=True)
    ):
        raise Refusal(
            f"model.input_shape {shape_text(shape)} does not fit input {value.name}, {shape_text(declared)}. "
            "Give one example's shape, without the batch"
            + (", and name the input that it is for: input_shape = { NAME = [...] }" if among_others else "")
        )
    value.shape = ir.Shape([declared[0], *shape])


def _batch_is_not_first(value: Value) -> bool:
    named = ["batch" in str(size).lower() for size in value.shape]
    return not named or (any(named) and not named[0])


def _require_batch_first(values: Sequence[Value], pinned: Mapping[str, Pinned]) -> None:
    """Name all the inputs that look like a setting or a state at once, so that one edit mends them."""
    shaped = [value for value in values if value.shape is not None]
    if len(values) == 1 or not any(map(_batch_is_not_first, shaped)):
        return
    free_batch = any(len(v.shape) and fixed_size(v.shape[0]) is None for v in shaped)
    odd = [v for v in shaped if _batch_is_not_first(v) or (free_batch and fixed_size(v.shape[0]))]
    entries = {**pinned, **{v.name: next(_compared_with(v), 0) for v in odd}}
    example = ", ".join(f"{json.dumps(name)} = {json.dumps(entry)}" for name, entry in entries.items())
    names = listing(f"{v.name} {shape_text(v.shape)}" for v in odd)
    pin = f"Pin what is not one for each example, as in model.inputs = {{ {example} }}, or export"
    verb = pin if len(odd) < len(values) else "Export"  # one input must be left for the data
    raise Refusal(f"the first axis is not the batch in input {names}. {verb} the model with the batch first")


def _readers(value: Value) -> Iterable[tuple[ir.Node, int]]:
    """The nodes that read the value, as it is or rearranged, each with the input at which it does."""
    for node, at in value.uses():
        yield node, at
        if node.op_type in REARRANGEMENTS and at == 0:
            yield from _readers(node.outputs[0])


def _table_size(value: Value) -> int | None:
    """If the value indexes a table, how many rows that has."""
    sizes = [
        table.shape[attribute(node, "axis", 0)]
        for node, at in _readers(value)
        if node.op_type == "Gather" and at == 1 and (table := literal(node.inputs[0])) is not None
    ]
    return min(filter(None, sizes), default=None)


def _compared_with(value: Value) -> Iterator[float]:
    for node, at in _readers(value):
        if node.op_type in _COMPARISONS and (other := literal(node.inputs[1 - at])) is not None:
            yield from other.ravel()[:1].tolist()


def _padding(value: Value) -> float | None:
    """The value that pads this input, if it may be padded: what the model compares it with, or else 0."""
    becomes_whole = any(
        node.op_type == "Cast" and not ir.DataType(attribute(node, "to")).is_floating_point()
        for node, _ in _readers(value)
    )
    is_discrete = not value.dtype.is_floating_point() or becomes_whole or "mask" in value.name.lower()
    return next(_compared_with(value), 0 if is_discrete else None)
