"""3×3 and 1×1 convolutions as matrix products. These passes are for speed alone.

Winograd's method (Lavin and Gray 2016) cuts an image into overlapping patches, and transforms them and the
kernels so that each place in a patch is one product over the channels. With tiles of 4×4 outputs, that
takes a quarter of the multiplications. Everything is a MatMul or a Gather, so those rules give the gradients.
"""

import math

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.preparation.passes.batch_last import Layer
from fedort.preparation.tracing.shapes import along, join, padded, shape_of
from fedort.preparation.tracing.trace import rank, seen_sizes

# For each side of a tile, the points at which the polynomials are evaluated, beside infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_USUAL_BATCH = 32
_MOVING = 60  # a value through memory takes as long as so many multiplications
_LEAST_PIXELS = 49  # of an image, for a 1×1 convolution: ORT multiplies one image at a time


@rewrite("3×3 Conv by Winograd's method", "Conv")
def winograd_conv(conv: ir.Node) -> Value | None:
    if (layer := Layer.ending_in(conv)) is None or layer.kernel != (3, 3):
        return None
    (depth, height, width), (channels, rows, columns) = layer.image, layer.result
    side = min(_POINTS, key=lambda side: _cost(layer, side))
    if _cost(layer, side) > 9 * rows * columns * depth * (channels + _MOVING):
        return None
    of_image, of_kernel, inverse = (np.kron(matrix, matrix) for matrix in _transforms(side))
    tall, wide, places = -(-rows // side), -(-columns // side), (side + 2) ** 2

    i, j, row, column = np.indices((side + 2, side + 2, tall, wide))
    down, across = i + side * row - layer.pads[0], j + side * column - layer.pads[1]
    is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    pixels = op.Transpose(op.Reshape(layer.x, [-1, height * width]))
    patches = op.Gather(
        padded(pixels, [0, 1], 0, 1), np.where(is_inside, down * width + across, height * width).ravel()
    )
    x = op.Reshape(op.Gemm(of_image, op.Reshape(patches, [places, -1])), [places, -1, depth])
    kernels = op.Gemm(of_kernel, op.Reshape(op.Transpose(layer.weight, perm=[1, 0, 2, 3]), [-1, 9]), transB=1)
    y = op.MatMul(x, op.Reshape(kernels, [places, depth, channels]))
    y = op.Reshape(op.Gemm(inverse, op.Reshape(y, [places, -1])), [side * side * tall * wide, -1])

    row, column = np.indices((rows, columns))
    order = np.ravel_multi_index(
        (row % side, column % side, row // side, column // side), (side, side, tall, wide)
    )
    y = op.Reshape(op.Transpose(op.Gather(y, order.ravel())), [-1, *layer.result])
    return y if layer.bias is None else y + along(layer.bias, 1, 4)


def _cost(layer: Layer, side: int) -> float:
    """For one example, in multiplications."""
    depth, (channels, rows, columns), places = layer.image[0], layer.result, (side + 2) ** 2
    tiles, transformed = math.ceil(rows / side) * math.ceil(columns / side), places + 3 * _MOVING
    kernels = depth * channels * 2 * _MOVING / _USUAL_BATCH
    return places * (tiles * (depth * channels + (depth + channels) * transformed / 2) + kernels)


def _transforms(side: int) -> tuple[Array, Array, Array]:
    """Three matrices, for which `inverse` @ ((`image` @ x) * (`kernel` @ w)) correlates x with three taps."""
    points = np.array(_POINTS[side])

    def evaluation(terms: int) -> Array:
        return np.vstack([points[:, None] ** np.arange(terms), np.eye(terms)[-1]])

    image = np.linalg.inv(evaluation(side + 2)).T
    return image.astype(np.float32), evaluation(3).astype(np.float32), evaluation(side).T.astype(np.float32)


@rewrite("1×1 Conv as a product", "Conv")
def pointwise_conv(conv: ir.Node) -> Value | None:
    x, weight, bias = inputs_of(conv, 3)
    is_plain = attribute(conv, "group", 1) == 1 and not any(attribute(conv, "pads", ()))
    if not is_plain or {*seen_sizes(weight)[2:], *attribute(conv, "strides", ())} != {1}:
        return None
    if math.prod(size or _LEAST_PIXELS for size in seen_sizes(x)[2:]) < _LEAST_PIXELS:
        return None
    y = op.MatMul(op.Flatten(weight), op.Reshape(x, [0, 0, -1]))
    y = op.Reshape(y, join([0, 0], shape_of(x, 2)))
    return y if bias is None else y + along(bias, 1, rank(x))
