"""A convolution with large kernels and many channels, in the frequency domain. This pass is for speed alone.

The Fourier transform turns it into one product over the channels for each frequency (Mathieu et al. 2014).
Images here are small, so each axis is transformed by a matrix. Gauss's trick makes a complex product from
three real ones, so that everything is a MatMul, and the gradients follow from that rule.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value, op
from fedort.graph.rewrite import rewrite
from fedort.preparation.passes.batch_last import Layer, largest

_USUAL_BATCH = 32
_LEAST_AREA = 16  # of a kernel. With 3×3, a small batch would be slower
_LEAST_GAIN = 1.5  # in multiplications, since thin products run more slowly and move more memory
_MAX_SPECTRUM_VALUES = 2**22  # of the kernels


class _Axis(NamedTuple):
    """Along one axis, the convolution is `inverse` @ ((`image` @ x) * (`kernel` @ w))."""

    image: Array
    kernel: Array
    inverse: Array


@rewrite("Conv done in the frequency domain", "MaxPool", "Conv")
def spectral_conv(last: ir.Node) -> Value | None:
    if (layer := Layer.ending_in(last)) is None or (not layer.has_pool and _feeds_pooling(last)):
        return None
    (depth, height, width), (channels, rows, columns), stride = layer.image, layer.result, 1 + layer.has_pool
    down = _transforms(height, layer.kernel[0], layer.pads[0], stride * rows)
    across = _transforms(width, layer.kernel[1], layer.pads[1], stride * columns)
    if not _pays(layer, down, across):
        return None
    tall, wide = len(down.image), len(across.image)

    x = op.Transpose(op.Reshape(layer.columns(), [depth, height * width, -1]), perm=[1, 0, 2])
    x = op.Reshape(op.Gemm(down.image, op.Reshape(x, [height, -1])), [tall, width, -1])
    x = op.Reshape(op.MatMul(across.image, x), [tall * wide, depth, -1])
    kernels = op.Gemm(
        np.kron(down.kernel, across.kernel), op.Reshape(layer.weight, [channels * depth, -1]), transB=1
    )
    y = op.Reshape(op.MatMul(op.Reshape(kernels, [tall * wide, channels, depth]), x), [tall, -1])

    y = op.Reshape(op.Gemm(_dealt(down.inverse, stride), y), [stride * rows, wide, -1])
    y = op.MatMul(_dealt(across.inverse, stride), y)
    if layer.has_pool:
        y = largest(largest(y, 2, axis=1), 2)
    y = op.Transpose(op.Reshape(y, [rows * columns, channels, -1]), perm=[1, 0, 2])
    return layer.finish(op.Reshape(y, [channels, -1]))


def _dealt(matrix: Array, stride: int) -> Array:
    """The matrix with even rows before odd ones, so that pooling is the larger of two halves."""
    return np.concatenate([matrix[at::stride] for at in range(stride)])


def _feeds_pooling(conv: ir.Node) -> bool:
    """Whether a pooling follows this Conv, in which case the two are rewritten together."""
    later = [use.node for use in conv.outputs[0].uses()]
    later += [use.node for node in later if node.op_type == "Relu" for use in node.outputs[0].uses()]
    return any(node.op_type == "MaxPool" and Layer.ending_in(node) for node in later)


def _transforms(size: int, kernel: int, before: int, outputs: int) -> _Axis:
    """The three matrices for one axis, on a circle so long that what wraps around lands in the padding."""
    length = max(size + before, outputs + kernel - 1 - before, kernel)
    rows: list[tuple[Array, Array, Array]] = []
    for frequency in range(length // 2 + 1):
        turn = 2j * np.pi * frequency / length
        x, w = np.exp(-turn * (np.arange(size) + before)), np.exp(turn * np.arange(kernel))
        y = np.exp(turn * np.arange(outputs)) / length
        if 2 * frequency % length == 0:
            rows.append((x.real, w.real, y.real))
        else:  # twice, since it stands for its conjugate too
            rows.append((x.real + x.imag, w.real, 2 * (y.real - y.imag)))
            rows.append((x.imag, w.real + w.imag, -2 * y.real))
            rows.append((x.real, w.imag - w.real, -2 * y.imag))
    image, kernels, inverse = (np.array(part, np.float32) for part in zip(*rows, strict=True))
    return _Axis(image, kernels, inverse.T)


def _pays(layer: Layer, down: _Axis, across: _Axis) -> bool:
    (depth, height, width), channels, area = layer.image, layer.result[0], math.prod(layer.kernel)
    (rows, tall), (columns, wide) = down.inverse.shape, across.inverse.shape
    spectrum = tall * wide * channels * depth
    transforms = depth * tall * width * (height + wide) + channels * tall * columns * (wide + rows)
    cost = spectrum * (1 + area / _USUAL_BATCH) + transforms
    direct = rows * columns * area * channels * depth
    return area >= _LEAST_AREA and spectrum <= _MAX_SPECTRUM_VALUES and _LEAST_GAIN * cost < direct
