"""A 3×3 convolution with many channels, as matrix products. This pass is for speed alone.

Winograd's method (Lavin and Gray 2016) cuts an image into overlapping patches, and transforms them and the
kernels so that each place in a patch is one product over the channels. With tiles of 4×4 outputs, that
takes a quarter of the multiplications. Everything is a MatMul or a Gather, so those rules give the gradients.
"""

import math

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.rewrite import rewrite
from fedort.preparation.passes.batch_last import Layer
from fedort.preparation.tracing.shapes import along, padded

# For each side of a tile, the points at which the polynomials are evaluated, beside infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_USUAL_BATCH = 32
_MOVING = 60  # a value through memory takes as long as so many multiplications
_LEAST_CHANNELS = 32  # below which the products are too thin to repay the transforms


@rewrite("3×3 Conv by Winograd's method", "Conv")
def winograd_conv(conv: ir.Node) -> Value | None:
    if (layer := Layer.ending_in(conv)) is None or layer.kernel != (3, 3):
        return None
    (depth, height, width), (channels, rows, columns) = layer.image, layer.result
    side = min(_POINTS, key=lambda side: _cost(layer, side))
    if min(depth, channels) < _LEAST_CHANNELS or _cost(layer, side) > 9 * rows * columns * depth * (
        channels + _MOVING
    ):
        return None
    of_image, of_kernel, inverse = (np.kron(matrix, matrix) for matrix in _transforms(side))
    tall, wide, places = -(-rows // side), -(-columns // side), (side + 2) ** 2

    i, j, row, column = np.indices((side + 2, side + 2, tall, wide))
    (top, left), whole = layer.pads[:2], (side * tall + 2, side * wide + 2)
    pixels = op.Reshape(op.Transpose(op.Reshape(layer.x, [-1, height * width])), [height, width, -1])
    pixels = padded(pixels, [top, left, whole[0] - top - height, whole[1] - left - width], 0, 1)
    within = np.ravel_multi_index((i + side * row, j + side * column), whole).ravel()
    patches = op.Gather(op.Reshape(pixels, [math.prod(whole), -1]), within)
    x = op.Reshape(op.Gemm(of_image, op.Reshape(patches, [places, -1])), [places, -1, depth])
    kernels = op.Gemm(of_kernel, op.Reshape(layer.weight, [-1, 9]), transB=1)
    y = op.MatMul(x, op.Transpose(op.Reshape(kernels, [places, channels, depth]), perm=[0, 2, 1]))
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
