"""Bring any opset to the one that ORT 1.19 runs, so that every later step knows one form of each operator.

`onnx.version_converter` cannot come down from the newest opsets, and on the way up it needs sizes that a
dynamic model does not have.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from fedort.graph.builder import OPSET, Value, op
from fedort.graph.nodes import attribute, building, describe, set_attributes, set_inputs
from fedort.graph.structure import literal, prune, replace
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.trace import DOMAINS

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset in which these attributes became inputs, in this order.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
} | {f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS}


def check_opset(model: ir.Model) -> None:
    version, newest = model.opset_imports[""], onnx.defs.onnx_opset_version()
    if version > newest:
        raise Refusal(f"it has opset {version}, and the installed onnx knows up to {newest}; upgrade onnx")


def convert_opset(model: ir.Model) -> int:
    version = model.opset_imports[""]
    for node in list(model.graph.all_nodes()):
        if not node.domain:
            assert isinstance(node.graph, ir.Graph)
            with building(node.graph, describe(node)):
                _convert(node, version)
    model.opset_imports.clear()
    model.opset_imports.update(DOMAINS)
    prune(model.graph)
    return int(version != OPSET)


def _convert(node: ir.Node, version: int) -> None:
    since, names = _BECAME_INPUTS.get(node.op_type, (0, ()))
    if version < since:
        set_inputs(node, [*node.inputs, *(_as_input(name, attribute(node, name)) for name in names)])
        set_attributes(node, dict.fromkeys(names))
    if node.op_type in _CHANGES:
        until, change = _CHANGES[node.op_type]
        if version < until and (result := change(node)) is not None:
            replace(node.outputs[0], result)
    if onnx.defs.has(node.op_type, OPSET):  # later attributes concern number formats that we do not train in
        set_attributes(
            node,
            dict.fromkeys(set(node.attributes) - set(onnx.defs.get_schema(node.op_type, OPSET).attributes)),
        )


def _as_input(name: str, value: object) -> object:
    if name == "scales":
        return np.array(value, np.float32)
    return [value] if name == "k" else value


def _softmax(node: ir.Node) -> Value | None:
    """Rewrite a Softmax from before opset 13, which flattened everything from its axis on."""
    x, axis = node.inputs[0], attribute(node, "axis", 1)
    if axis == -1:
        return None
    return op.Reshape(op(node.op_type, op.Flatten(x, axis=axis), axis=-1), op.Shape(x))


def _resize(node: ir.Node) -> Value:
    x, scales = node.inputs
    mode = attribute(node, "mode", "nearest").replace("bilinear", "linear")
    # The old operator leaves rounding open, and ORT rounds up where it shrinks.
    rounding = "ceil" if (given := literal(scales)) is not None and given.max() <= 1 else "floor"
    return op.Resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
    )


def _split(node: ir.Node) -> None:
    if len(node.inputs) == 1:
        set_attributes(node, {"num_outputs": len(node.outputs)})


def _grid_sample(node: ir.Node) -> None:
    set_attributes(node, {"mode": attribute(node, "mode", "bilinear").removeprefix("bi")})


def _scatter(node: ir.Node) -> Value:
    return op.ScatterElements(*node.inputs, axis=attribute(node, "axis", 0))


def _image_scaler(node: ir.Node) -> Value:
    bias = np.array(attribute(node, "bias", [0.0]), np.float32).reshape(-1, 1, 1)
    return op.Add(op.Mul(node.inputs[0], attribute(node, "scale", 1.0)), bias)


def _crop(node: ir.Node) -> Value:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _ALWAYS, -right or _ALWAYS]
    return op.Slice(node.inputs[0], [top, left], ends, [2, 3])


def _affine(node: ir.Node) -> Value:
    return op.Mul(node.inputs[0], attribute(node, "alpha", 1.0)) + attribute(node, "beta", 0.0)


def _scaled(activation: str) -> Callable[[ir.Node], Value]:
    """alpha · f(beta · x)"""
    return lambda node: (
        op(activation, op.Mul(node.inputs[0], attribute(node, "beta", 1.0))) * attribute(node, "alpha", 1.0)
    )


_ALWAYS = 10**6
# Each change, and the opset from which it is no longer needed.
_CHANGES: dict[str, tuple[int, Callable[[ir.Node], Value | None]]] = {
    "Softmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "Hardmax": (13, _softmax),
    "Upsample": (_ALWAYS, _resize),
    "Resize": (11, _resize),
    "Split": (18, _split),
    "GridSample": (20, _grid_sample),
    "RoiAlign": (
        16,
        lambda node: set_attributes(node, {"coordinate_transformation_mode": "output_half_pixel"}),
    ),
    "Scatter": (_ALWAYS, _scatter),
    # Experimental operators, which left the standard and live on in files from Core ML and CNTK.
    "ImageScaler": (_ALWAYS, _image_scaler),
    "Crop": (_ALWAYS, _crop),
    "Affine": (_ALWAYS, _affine),
    "ScaledTanh": (_ALWAYS, _scaled("Tanh")),
    "ParametricSoftplus": (_ALWAYS, _scaled("Softplus")),
    "DynamicSlice": (_ALWAYS, lambda node: op.Slice(*node.inputs)),
    "Log1p": (_ALWAYS, lambda node: op.Log(op.Add(*node.inputs, 1.0))),
    "Expm1": (_ALWAYS, lambda node: op.Exp(node.inputs[0]) - 1.0),
}
