"""A linear layer on a sequence, as exporters write it: MatMul with a transposed weight, and then Add."""

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.preparation.native.rows import is_large
from fedort.preparation.tracing.trace import dtype, rank, shapes


@rewrite("linear layers as one product", "Add")
def linear(add: ir.Node) -> Value | None:
    """Gemm starts from the bias, and transposes neither the weight nor its gradient."""
    product, bias = sorted(inputs_of(add, 2), key=rank, reverse=True)
    matmul = product.producer()
    if not matmul or matmul.op_type != "MatMul" or len(product.uses()) > 1 or dtype(product) != "float32":
        return None
    x, weight = inputs_of(matmul, 2)
    if rank(weight) != 2 or shapes(bias) != [shapes(weight)[0][1:]] or not is_large(product):
        return None
    if (flip := weight.producer()) and flip.op_type == "Transpose" and attribute(flip, "perm") != [0, 1]:
        y = op.Gemm(op.Flatten(x, axis=-1), flip.inputs[0], bias, transB=1)
    else:
        y = op.Gemm(op.Flatten(x, axis=-1), weight, bias)
    return op.Reshape(y, op.Concat(op.Shape(x, end=-1), op.Shape(bias), axis=0))
