"""A linear layer that multiplies by a transposed weight, as one Gemm, so that the weight is never copied."""

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute
from fedort.graph.rewrite import rewrite


@rewrite("transposed weights read in place", "MatMul")
def transposed_linear(node: ir.Node) -> Value | None:
    x, flipped = node.inputs
    flip = flipped.producer() if flipped else None
    if not flip or flip.op_type != "Transpose" or attribute(flip, "perm", [1, 0]) != [1, 0]:
        return None
    weight = flip.inputs[0]
    if (
        not weight
        or not weight.is_initializer()
        or weight.const_value is None
        or len(weight.const_value.shape) != 2
    ):
        return None
    rows = op.Gemm(op.Flatten(x, axis=-1), weight, transB=1)
    rows.producer().name = f"{node.name}/Gemm"
    return op.Reshape(rows, op.Concat(op.Shape(x, end=-1), [weight.const_value.shape[0]], axis=0))
