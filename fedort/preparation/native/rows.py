"""Cross-entropy, and the size from which a kernel for rows or elements is worth a form of its own."""

import onnx_ir as ir

from fedort.graph.builder import KERNELS, Value, make_outputs
from fedort.graph.nodes import INT64, attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.preparation.tracing.trace import dtype, rank, shapes, trace

_LARGE = 4096  # values, in the larger of the two samples, which hold a few examples


def is_large(x: Value) -> bool:
    return max(sample.size for sample in trace(x).samples) >= _LARGE  # type: ignore[no-any-return]


@rewrite("cross-entropy in a native kernel", "GatherElements")
def cross_entropy(pick: ir.Node) -> Value | None:
    scores, labels = inputs_of(pick, 2)
    softmax, last = scores.producer(), (-1, rank(scores) - 1)
    if not softmax or softmax.op_type != "LogSoftmax" or len(scores.uses()) > 1 or not is_large(scores):
        return None
    if attribute(softmax, "axis", -1) not in last or attribute(pick, "axis", 0) not in last:
        return None
    if shapes(labels) != [(*shape[:-1], 1) for shape in shapes(scores)] or dtype(labels) != INT64.numpy():
        return None
    return make_outputs("LogLikelihood", [softmax.inputs[0], labels], 2, KERNELS)[0]
