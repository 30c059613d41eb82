"""Nodes that version 0.5 of the WebGPU plug-in would take and then get wrong. They go to the CPU."""

from collections.abc import Callable
from typing import Any

import onnx

from fedort.engine.gpu.node import Known, Node
from fedort.graph.proto import all_nodes

_OPTION = "ep.webgpuexecutionprovider.forceCpuNodeNames"


def spare(model: onnx.ModelProto, options: Any) -> None:
    """Name those nodes in the session's options."""
    known = Known(model)
    nodes = [n for n in all_nodes(model.graph) if n.op_type in _FAULTS and _FAULTS[n.op_type](Node(n, known))]
    for number, node in enumerate(nodes):
        node.name = node.name if node.name.isprintable() and node.name else f"fedort/cpu{number}"
    if nodes:
        options.add_session_config_entry(_OPTION, "\n".join(node.name for node in nodes))


def _is_3d(node: Node) -> bool:
    return len(node("kernel_shape", ())) > 2 or node.known.ranks.get(node.name_of(1), 0) > 4


def _is_unusual_resize(node: Node) -> bool:
    """It interpolates only along a picture's last two axes, and without a filter."""
    scales = node.constant(2) if len(node.inputs) > 2 else None
    is_usual = scales is not None and len(scales) == 4 and (scales[:2] == 1).all() and not node("antialias")
    return bool(node("mode", b"nearest") != b"nearest" and not is_usual)


_FAULTS: dict[str, Callable[[Node], bool]] = {
    # WGSL promises only three or four digits of these.
    **dict.fromkeys(["Sin", "Cos", "Tan", "Asin", "Acos", "Atan"], lambda node: True),
    "Conv": lambda node: node("group", 1) > 1 and _is_3d(node),
    "ConvTranspose": _is_3d,
    "Einsum": lambda node: True,  # it does not broadcast
    "If": lambda node: True,  # it loses a branch's result that the CPU has computed
    "Pad": lambda node: node("mode") == b"wrap",
    "Resize": _is_unusual_resize,
}
