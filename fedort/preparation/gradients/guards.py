"""Find where a graph computes NaN or infinity and then selects other elements, as `where(x > 0, log(x), 0)`.

The gradient that reaches such an element is zero, and zero times its slope would be NaN. Guarding every
rule against that would slow all models, so only the nodes between the two places are guarded.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value

UNGUARDED = "unguarded"  # marks a node whose NaN would reach the loss whatever is selected

# These can give NaN or infinity for finite inputs. So can a Softmax, over a row that is masked throughout.
_SINGULAR = {
    "Acos", "Acosh", "Asin", "Atanh", "Cosh", "Div", "Exp", "Log", "LogSoftmax", "Mod", "Pow", "Reciprocal",
    "ReduceLogSum", "ReduceLogSumExp", "Sinh", "Softmax", "Sqrt", "Tan",
}  # fmt: skip
# These give some elements of an input a gradient of exactly zero.
_SELECTING = {
    "Clip", "Compress", "Gather", "GatherElements", "GatherND", "LogSoftmax", "Max", "Min", "ReduceLogSumExp",
    "ReduceMax", "ReduceMin", "Relu", "Slice", "Softmax", "TopK", "Where", "LogLikelihood", "Pointwise",
}  # fmt: skip
# Layers end the search: one NaN would spread over all that they put out.
_LAYERS = {
    "BatchNormalization", "Conv", "ConvTranspose", "Einsum", "Gemm", "InstanceNormalization",
    "LayerNormalization", "MatMul", "Normalize", "Recurrent", "Scan", "Shape", "Size",
}  # fmt: skip


def unselected_infinities(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes that need a guard. `nodes` are in order."""
    suspect: set[Value] = set()
    for node in nodes:
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type not in _LAYERS and (
            _is_singular(node) or any(value in suspect or _is_infinite_constant(value) for value in inputs)
        ):
            suspect.update(node.outputs)
    selected: set[Value] = set()
    for node in reversed(nodes):
        if node.op_type in _SELECTING or (
            node.op_type not in _LAYERS and not selected.isdisjoint(node.outputs)
        ):
            selected.update(node.inputs)
    return {value.producer() for value in suspect & selected if UNGUARDED not in value.producer().meta}


def _is_singular(node: ir.Node) -> bool:
    if node.op_type in ("Div", "Mod", "Pow") and (constant := _constant(node.inputs[1])) is not None:
        is_harmless = (constant >= 0) & (constant % 1 == 0) if node.op_type == "Pow" else constant != 0
        return not is_harmless.all()
    return node.op_type in _SINGULAR


def _is_infinite_constant(value: Value) -> bool:
    return (constant := _constant(value)) is not None and not np.isfinite(constant).all()


def _constant(value: Value) -> np.ndarray | None:
    """The value's array, if it is a float constant. A parameter is not one."""
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.dtype.is_floating_point() else None
