"""An LSTM or a GRU of the usual kind, over its whole sequence."""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import KERNELS, Value, make_outputs, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.preparation.passes.recurrent import USUAL_CELL
from fedort.preparation.tracing.trace import shapes


@rewrite("recurrent layers in a native kernel", "Scan")
def recurrent(scan: ir.Node) -> list[Value] | None:
    if USUAL_CELL not in scan.metadata_props:
        return None
    (product,) = (node for node in attribute(scan, "body") if node.op_type == "Gemm")
    (_, weight, bias), (*initial, gates) = inputs_of(product, 3), scan.inputs
    bias = np.zeros(shapes(weight)[0][0], np.float32) if bias is None else bias
    y, final, _ = make_outputs("Recurrent", [gates, weight, bias, op.Concat(*initial, axis=1)], 3, KERNELS)
    return [*make_outputs("Split", [final], len(initial), axis=1, num_outputs=len(initial)), y]
