"""Convolutions, in standard operators, with a mark wherever ORT's faster ConvGrad could stand in for them."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fedort.graph.builder import Operand, Value, op
from fedort.graph.nodes import attributes
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.tracing.shapes import join, padded, reshape_like, shape_of
from fedort.preparation.tracing.trace import rank, setting, shapes
from fedort.store.bundle import CONV_GRAD

_PRODUCT_WIDTH = 128  # a matrix product is slow if it is much narrower
_TO_THE_END = 2**62


def _geometry(node: ir.Node) -> dict[str, Any]:
    """A convolution's attributes. A pass has already made the padding explicit."""
    given = attributes(node)
    kernel = list(shapes(node.inputs[1])[0][2:])
    return {"kernel_shape": kernel} | {
        key: given[key] for key in ("dilations", "group", "pads", "strides") if key in given
    }


def _marked(result: Value, place: int, operands: Sequence[Value], geometry: dict[str, Any]) -> Value:
    """Record that the result is this output of ConvGrad on these operands."""
    marked = op.Identity(result)
    marked.producer().metadata_props[CONV_GRAD] = json.dumps([[v.name for v in operands], geometry, place])
    return marked


def spread_over(x: Value, gradient: Value, weight: Operand, geometry: dict[str, Any]) -> Value:
    """The adjoint of a convolution of something the size of x, whatever that size is at run time."""
    if set(geometry.get("strides") or [1]) == {1}:
        return op.ConvTranspose(gradient, weight, **geometry)
    axes = list(range(2, rank(x)))
    starts = (geometry.get("pads") or [0] * len(axes))[: len(axes)]
    spread = op.ConvTranspose(gradient, weight, **geometry | {"pads": None})
    # The windows may stop short of the input's end, by less than a stride.
    spread = padded(spread, [0] * len(axes) + geometry["strides"], 2)
    return op.Slice(spread, starts, shape_of(x, 2) + starts, axes)


def _of_kernel(gradient: Value, x: Value, weight: Value, geometry: dict[str, Any]) -> Value:
    """The kernel's gradient. Each place in the kernel saw one slice of x, and its gradient is that slice's
    product with the output's.

    With the batch last, a slice is long runs to copy. Unlike all the windows at once, it is no larger than x.
    """
    kernel, groups = geometry["kernel_shape"], geometry.get("group", 1)
    count, ones = len(kernel), [1] * len(kernel)
    axes, dilations = list(range(2, 2 + count)), geometry.get("dilations", ones)

    def by_group(value: Value) -> Value:
        moved = op.Transpose(value, perm=[1, *axes, 0])
        return op.Reshape(moved, join([groups, -1], op.Shape(moved, start=1)))

    def seen_from(place: tuple[int, ...]) -> Value:
        starts = [at * step for at, step in zip(place, dilations, strict=True)]
        ends = [
            (at + 1 - k) * step or _TO_THE_END for at, k, step in zip(place, kernel, dilations, strict=True)
        ]
        return op.Reshape(op.Slice(image, starts, ends, axes, geometry.get("strides", ones)), [0, 0, -1])

    image = by_group(padded(x, geometry["pads"], 2) if any(geometry.get("pads", ())) else x)
    rows = op.Reshape(by_group(gradient), [0, 0, -1])
    slices = [seen_from(place) for place in itertools.product(*map(range, kernel))]
    together = -(-_PRODUCT_WIDTH // shapes(weight)[0][1])
    products = [
        op.MatMul(rows, op.Transpose(_joined(slices[at : at + together], 1), perm=[0, 2, 1]))
        for at in range(0, len(slices), together)
    ]
    by_place = op.Reshape(_joined(products, 2), [0, 0, len(slices), -1])
    result = reshape_like(op.Transpose(by_place, perm=[0, 1, 3, 2]), weight)
    return _marked(result, 1, [gradient, x, weight], geometry)


def _joined(parts: list[Value], axis: int) -> Value:
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def _bias(s: Step) -> Value:
    return op.ReduceSum(s.g, [0, *range(2, rank(s.y))], keepdims=0)


@rule("Conv")
def conv(s: Step) -> list[Value]:
    weight, geometry = s.node.inputs[1], _geometry(s.node)
    of_input = spread_over(s.x, s.g, weight, geometry)
    # For a grouped convolution in one or three dimensions, ConvGrad writes past the input gradient's end.
    if s("group", 1) == 1 or rank(s.x) == 4:
        of_input = _marked(of_input, 0, [s.g, s.x, weight], geometry)
    return [of_input, _of_kernel(s.g, s.x, weight, geometry) if s.needed[1] else None, _bias(s)]


@rule("ConvTranspose")
def conv_transpose(s: Step) -> list[Value]:
    """The gradients of a ConvTranspose, which is a Conv's adjoint, so the two rules mirror each other."""
    weight, axes = s.node.inputs[1], list(range(2, rank(s.y)))
    whole = op.Conv(s.g, weight, **_geometry(s.node))
    x = s.x
    # Output padding of a stride or more, which dilation allows, gives that Conv positions to spare.
    strides = s("strides", [1] * len(axes))
    spare = [
        extra // stride for extra, stride in zip(s("output_padding", [0] * len(axes)), strides, strict=True)
    ]
    if any(spare):
        whole = op.Slice(whole, [0] * len(axes), shape_of(x, 2), axes)
        x = padded(x, [0] * len(axes) + spare, 2)
    return [whole, _of_kernel(x, s.g, weight, _geometry(s.node)), _bias(s)]


@rule("Col2Im")
def col2im(s: Step) -> Value:
    """The gradient of Col2Im: a convolution with one-hot kernels, which cuts the blocks out again."""
    block = setting(s.node, 2)
    kernels = np.eye(math.prod(block), dtype=np.float32).reshape(-1, 1, *block)
    planes = op.Reshape(s.g, join([-1, 1], shape_of(s.y, 2)))
    return reshape_like(op.Conv(planes, kernels, **attributes(s.node)), s.x)
