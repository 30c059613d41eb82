"""Lowers a graph's opset, since a GPU's kernels lag behind the CPU's."""

import onnx
from onnx import defs

from fedort.graph.proto import all_nodes

_OLDEST_OPSET = 18
# From then to 21, these gained only number formats, or attributes and modes that show in the node.
_SAME_MEANING = {
    "AveragePool", "Cast", "CastLike", "Constant", "ConstantOfShape", "Equal", "Flatten", "Identity", "If",
    "IsInf", "IsNaN", "Loop", "Pad", "ReduceMax", "ReduceMin", "Reshape", "Resize", "Scan", "Shape", "Size",
    "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
_NEWER_MODES = (b"wrap", b"half_pixel_symmetric")


def use_oldest_opset(model: onnx.ModelProto) -> None:
    """Lower the opset as far as the graph keeps its meaning. ORT 1.19 has no CUDA kernel for 21's Reshape."""
    (opset,) = (entry for entry in model.opset_import if not entry.domain)
    standard = (node for node in all_nodes(model.graph) if not node.domain)
    opset.version = max((_oldest_opset(node, opset.version) for node in standard), default=_OLDEST_OPSET)


def _oldest_opset(node: onnx.NodeProto, current: int) -> int:
    since = max(defs.get_schema(node.op_type, current).since_version, _OLDEST_OPSET)
    if node.op_type not in _SAME_MEANING:
        return since
    known = defs.get_schema(node.op_type, _OLDEST_OPSET).attributes
    fits = all(given.name in known and given.s not in _NEWER_MODES for given in node.attribute)
    return _OLDEST_OPSET if fits else min(since, _OLDEST_OPSET + 1)
