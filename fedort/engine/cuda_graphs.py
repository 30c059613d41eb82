"""Edits that keep a graph on the GPU. Neither changes what it computes.

ORT gives a node to the CPU, without a word, whenever CUDA has no kernel for that version of its operator.
"""

from collections.abc import Collection

import onnx
from onnx import defs, helper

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
    """Lower the opset as far as the graph keeps its meaning.

    CUDA's kernels lag behind the CPU's: older releases have none even for opset 21's Reshape.
    """
    (opset,) = (entry for entry in model.opset_import if not entry.domain)
    standard = (node for node in all_nodes(model.graph) if not node.domain)
    opset.version = max((_oldest_opset(node, opset.version) for node in standard), default=opset.version)


def shield(graph: onnx.GraphProto, parameters: Collection[str]) -> None:
    """Let the model read each parameter only through a copy that the GPU makes.

    ORT keeps an input on the CPU if any node there reads it, and writes in place would then go to a
    temporary. The copy is a Sum of one term, since an Identity would be optimized away.
    """
    copies = {name: f"fedort/copy/{name}" for name in parameters}
    for node in all_nodes(graph):
        written = int(node.op_type == "InPlaceAccumulatorV2")  # its first input
        node.input[written:] = [copies.get(name, name) for name in node.input[written:]]
    graph.node.extend(helper.make_node("Sum", [name], [copy]) for name, copy in copies.items())


def _oldest_opset(node: onnx.NodeProto, current: int) -> int:
    since = max(defs.get_schema(node.op_type, current).since_version, _OLDEST_OPSET)
    if node.op_type not in _SAME_MEANING:
        return since
    known = defs.get_schema(node.op_type, _OLDEST_OPSET).attributes
    fits = all(given.name in known and given.s not in _NEWER_MODES for given in node.attribute)
    return _OLDEST_OPSET if fits else min(since, _OLDEST_OPSET + 1)
