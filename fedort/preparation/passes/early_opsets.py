"""Bring a model from before opset 7, which no current runtime loads, to opset 7.

`onnx.version_converter` cannot: it needs every size, the batch's too.
"""

import onnx
import onnx_ir as ir

from fedort.graph.builder import op
from fedort.graph.nodes import attribute, building, describe, set_attributes, set_inputs
from fedort.graph.serialization import inferred
from fedort.preparation.refusal import refuse

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"}
_WAY_OUT = "export the model again with opset 7 or newer"


def leave_early_opsets(model: ir.Model) -> int:
    if model.opset_imports[""] >= 7:
        return 0
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    for node in nodes:
        with building(node.graph, describe(node)):
            _to_opset_6(node)
    model.graph.sort()
    model.opset_imports[""] = 6  # the first in which shapes can be inferred throughout
    known = inferred(model)
    for node in nodes:
        with building(node.graph, describe(node)):
            _to_opset_7(node, known)
    model.graph.sort()
    model.opset_imports[""] = 7
    return 1


def _to_opset_6(node: ir.Node) -> None:
    set_attributes(node, {"consumed_inputs": None})
    if node.op_type == "Reshape" and len(node.inputs) == 1:
        set_inputs(node, [node.inputs[0], attribute(node, "shape")])
        set_attributes(node, {"shape": None})
    elif node.op_type == "Cast" and isinstance(kind := attribute(node, "to"), str):
        set_attributes(node, {"to": ir.DataType[kind.upper()]})
    elif node.op_type == "Concat":
        set_attributes(node, {"axis": attribute(node, "axis", 1)})


def _to_opset_7(node: ir.Node, known: dict[str, ir.Value]) -> None:
    """Rewrite a node from before opset 7.

    A second operand used to be lined up from a given axis on, and now is with the last axes.
    """
    axis = None
    if node.op_type in _BROADCASTING:
        axis = attribute(node, "axis") if attribute(node, "broadcast") else None
        set_attributes(node, {"axis": None})
    if axis is not None or node.op_type == "PRelu":
        first, second = (known[str(value.name)].shape for value in node.inputs if value)
        if first is None or second is None:
            raise refuse(node, f"it is not known how many axes its inputs have; {_WAY_OUT}")
        start = 1 if axis is None else axis  # PRelu has a slope for each channel
        if axes := list(range(len(second), len(first[start:]))):
            node.replace_input_with(1, op.Unsqueeze(node.inputs[1], axes=axes))
    set_attributes(node, dict.fromkeys(["broadcast", "is_test", "output_sequence"]))
    if onnx.defs.has(node.op_type, 7):
        for name in set(node.attributes) - set(onnx.defs.get_schema(node.op_type, 7).attributes):
            raise refuse(node, f"its attribute {name} has left the standard; {_WAY_OUT}")
