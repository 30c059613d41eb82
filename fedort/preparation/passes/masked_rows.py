"""Make attention give zeros for a row that is masked throughout, where the exporter meant it to.

PyTorch gives such a row no weights at all. Its dynamo exporter writes `Where(IsNaN(p), 0, p)` after the
Softmax for that, but masks with the lowest finite number, so no NaN arises and the row attends to every
position, later ones too. This edit is made to the user's graph, so that the export computes what was trained.
"""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import building
from fedort.graph.structure import literal


def mask_with_infinity(graph: ir.Graph) -> int:
    """Make each such mask use −∞. Returns how many were changed."""
    masks = [node for node in graph.all_nodes() if _is_finite_mask(node) and _expects_nan(node.outputs[0])]
    for node in masks:
        with building(node.graph):  # twice the lowest number is −∞, in any format
            node.replace_input_with(2, op.Add(node.inputs[2], node.inputs[2]))
    if masks:
        graph.sort()
    return len(masks)


def _is_finite_mask(node: ir.Node) -> bool:
    fill = literal(node.inputs[2]) if node.op_type == "Where" else None
    return fill is not None and fill.dtype.kind == "f" and bool((fill == np.finfo(fill.dtype).min).all())


def _expects_nan(value: Value, path: tuple[str, ...] = ("Add", "Softmax", "IsNaN")) -> bool:
    """Whether every reader of a mask adds it to scores whose Softmax is then tested for NaN."""
    readers = value.consumers()
    if len(path) == 1:
        return any(node.op_type == path[0] for node in readers)
    return bool(readers) and all(
        n.op_type == path[0] and _expects_nan(n.outputs[0], path[1:]) for n in readers
    )
