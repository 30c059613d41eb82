"""Make every window's padding explicit: `auto_pad`, `output_shape` and `ceil_mode` all hide some."""

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, set_attributes, set_inputs
from fedort.graph.rewrite import rewrite
from fedort.preparation.refusal import refuse
from fedort.preparation.tracing.shapes import join, padded
from fedort.preparation.tracing.trace import fixed_sizes, seen_sizes, shapes

_POOLS = ("MaxPool", "AveragePool", "LpPool")
_LOWEST = float(np.finfo(np.float32).min)


def _window(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """How far a window reaches along each axis, and its stride."""
    kernel = np.array(attribute(node, "kernel_shape") or shapes(node.inputs[1])[0][2:])
    ones = [1] * len(kernel)
    return (kernel - 1) * attribute(node, "dilations", ones) + 1, np.array(attribute(node, "strides", ones))


def _pad_input(node: ir.Node, pads: Value) -> None:
    if any(output.uses() for output in node.outputs[1:]):
        raise refuse(node, "its indices cannot be used with this padding; export it with explicit pads")
    fill = _LOWEST if node.op_type == "MaxPool" else None
    set_inputs(node, [padded(node.inputs[0], pads, 2, fill=fill), *node.inputs[1:]])


@rewrite("ceil_mode as explicit padding", *_POOLS, nested=True)
def ceil_mode(node: ir.Node) -> ir.Node | None:
    """Replace a pool's `ceil_mode` with explicit padding.

    ORT 1.19 keeps a last window that lies wholly in the padding, and miscounts one that overhangs.
    """
    if not attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return None
    reach, strides = _window(node)
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * len(reach)), (2, -1))
    # Enough for every window that starts inside the input, and for no other.
    ends = np.maximum(np.minimum(after + strides - 1, reach - 1), after)
    if attribute(node, "count_include_pad"):  # the model's own padding counts, and the overhang does not
        _pad_input(node, [*before, *after])
        before, ends = before * 0, ends - after
        set_attributes(node, {"count_include_pad": 0})
    elif node.op_type != "AveragePool" and any(ends >= attribute(node, "kernel_shape")):  # too much for ORT
        _pad_input(node, [*before, *ends])
        before = ends = before * 0
    set_attributes(node, {"ceil_mode": None, "auto_pad": None, "pads": [*before.tolist(), *ends.tolist()]})
    return node


@rewrite("auto_pad as explicit padding", "Conv", *_POOLS)
def auto_pad(node: ir.Node) -> Value | ir.Node | None:
    """Replace `auto_pad` with explicit padding.

    ConvGrad reads `auto_pad` as no padding, and gives a wrong gradient in silence.
    """
    return _explicit_pads(node, fixed_sizes(node.inputs[0])[2:])


@rewrite("auto_pad as explicit padding", "Conv", *_POOLS)
def dilated_auto_pad(node: ir.Node) -> Value | ir.Node | None:
    """Replace a dilated node's `auto_pad` with explicit padding.

    With dilation ORT cannot even run `auto_pad`, so this comes before any size is known.
    """
    return _explicit_pads(node, [None]) if max(attribute(node, "dilations", [1])) > 1 else None


def _explicit_pads(node: ir.Node, sizes: list[int | None]) -> Value | ir.Node | None:
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return None
    reach, strides = _window(node)
    x, lower = node.inputs[0], int(mode == "SAME_LOWER")
    set_attributes(node, {"auto_pad": None, "ceil_mode": None})
    if None not in sizes or all(strides == 1):
        total = np.maximum(reach - 1 - (np.array([size or 1 for size in sizes]) - 1) % strides, 0)
        before = (total + lower) // 2
        set_attributes(node, {"pads": [*before.tolist(), *(total - before).tolist()]})
        return node

    total = op.Max(op.Sub(reach - 1, op.Mod(op.Shape(x, start=2) - 1, strides)), 0)
    before = (total + lower) / 2
    pads = join(before, total - before)
    _pad_input(node, pads)
    if node.op_type != "AveragePool" or attribute(node, "count_include_pad"):
        return node
    geometry = {name: attribute(node, name) for name in ("kernel_shape", "strides", "dilations")}
    inside = padded(op.Expand(1.0, join([1, 1], op.Shape(x, start=2))), pads, 2)
    return op.AveragePool(node.inputs[0], **geometry) / op.AveragePool(inside, **geometry)


@rewrite("ConvTranspose's output size as explicit padding", "ConvTranspose")
def output_shape(node: ir.Node) -> ir.Node | None:
    mode = attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME") and attribute(node, "output_shape") is None:
        return None
    reach, strides = _window(node)
    extra = np.array(attribute(node, "output_padding", [0] * len(reach)))
    before_sizes, after_sizes = (np.array(shapes(v)[0][2:]) for v in (node.inputs[0], node.outputs[0]))
    if attribute(node, "output_shape") and None in seen_sizes(node.inputs[0])[2:]:
        raise refuse(node, "output_shape needs an input of fixed size; set model.input_shape")
    total = strides * (before_sizes - 1) + extra + reach - after_sizes
    cut = np.maximum(total, 0)
    before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
    pads = [*before.tolist(), *(cut - before).tolist()]
    set_attributes(node, {"auto_pad": None, "output_shape": None, "pads": pads})
    set_attributes(node, {"output_padding": (extra + cut - total).tolist()})
    return node
