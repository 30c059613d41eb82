"""A thin convolution and its 2×2 max-pooling, as one matrix product. This pass is for speed alone.

ORT convolves one image at a time, which wastes most of a small product, and pools slowly when a gradient
needs the indices. Here the batch is the last axis, so windows are whole rows to copy. The kernel is laid
at each of the pool's four offsets within a window one larger, so pooling is the maximum of four slabs.
"""

import itertools
import math

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.rewrite import rewrite
from fedort.preparation.passes.batch_last import Layer, largest
from fedort.preparation.tracing.shapes import padded

# The larger window costs arithmetic, which pays only while the product is small.
_MAX_KERNELS = 128
_MAX_WINDOW_VALUES = 2**15  # for one example


@rewrite("thin Conv and MaxPool fused", "MaxPool")
def pooled_conv(pool: ir.Node) -> Value | None:
    if (layer := Layer.ending_in(pool)) is None:
        return None
    (depth, height, width), (tall, wide), (channels, rows, columns) = layer.image, layer.kernel, layer.result
    window, pads = (depth, tall + 1, wide + 1), layer.pads
    if channels * depth > _MAX_KERNELS or math.prod(window) * rows * columns > _MAX_WINDOW_VALUES:
        return None

    pixels = layer.columns()
    image = (depth, height + pads[0] + pads[2], width + pads[1] + pads[3])
    if any(pads):
        pixels = op.Reshape(
            padded(op.Reshape(pixels, [*layer.image, -1]), pads, 1, 1), [math.prod(image), -1]
        )
    windows = op.Reshape(
        op.Gather(pixels, _window_places(image, window, rows, columns)), [math.prod(window), -1]
    )
    kernels = op.MatMul(op.Reshape(layer.weight, [channels * depth, tall * wide]), _offsets(tall, wide))
    slabs = op.Gemm(op.Reshape(kernels, [4 * channels, math.prod(window)]), windows)
    return layer.finish(largest(slabs, 4))


def _window_places(image: tuple[int, ...], window: tuple[int, ...], rows: int, columns: int) -> Array:
    """For each place within a window, and then each window, the pixel that it covers."""
    channel, down, across, row, column = np.indices((*window, rows, columns))
    return np.ravel(np.ravel_multi_index((channel, down + 2 * row, across + 2 * column), image))


def _offsets(tall: int, wide: int) -> Array:
    """Four matrices, each of which moves a flat kernel to one corner of the window."""
    unit = np.eye(tall * wide, dtype=np.float32).reshape(-1, tall, wide)
    corners = itertools.product([(0, 1), (1, 0)], repeat=2)
    return np.stack([np.pad(unit, [(0, 0), *corner]).reshape(len(unit), -1) for corner in corners])
