"""Compute in float32 throughout: ORT trains in nothing else. The export gets its own formats back."""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import op
from fedort.graph.nodes import FLOAT, attribute, set_attributes
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import set_array

OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}


def use_float32(model: ir.Model) -> int:
    count = 0
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in OTHER_FLOATS:
                set_array(value, _narrowed(value.const_value))
                count += 1
        for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
            if value.dtype in OTHER_FLOATS:
                value.dtype = FLOAT
        for node in graph:
            for name, found in list(node.attributes.items()):
                if found.type == ir.AttributeType.TENSOR and found.value.dtype in OTHER_FLOATS:
                    set_attributes(node, {name: ir.tensor(_narrowed(found.value))})
                    count += 1
                elif name in ("to", "dtype") and attribute(node, name) in OTHER_FLOATS:
                    set_attributes(node, {name: FLOAT})
                    count += 1
    return count


@rewrite("ArgMax and ArgMin in float64", "ArgMax", "ArgMin", nested=True)
def wide_arg_extremes(node: ir.Node) -> ir.Node:
    """Cast the input of ArgMax or ArgMin to float64, since ORT 1.19 has neither for int64."""
    node.replace_input_with(0, op.Cast(node.inputs[0], to=ir.DataType.DOUBLE))
    return node


def _narrowed(tensor: ir.TensorProtocol) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(tensor.numpy()).astype(np.float32)
