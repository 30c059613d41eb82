"""What the fast convolutions share. They put the batch last, so that their work is a few large products."""

import math
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, inputs_of, make_node
from fedort.preparation.gradients.arithmetic import FIRST_WINS
from fedort.preparation.tracing.trace import fixed_sizes, rank

_COLUMNS = "with the batch last"
_NEUTRAL = {"auto_pad": "NOTSET", "ceil_mode": 0, "dilations": [1, 1], "group": 1}


@dataclass(frozen=True)
class Layer:
    """A plain 2-D convolution of known sizes, with any ReLU and 2×2 max-pooling that follow it."""

    x: Value
    weight: Value
    bias: Value | None
    pads: list[int]
    image: tuple[int, ...]  # depth, height and width
    kernel: tuple[int, ...]
    result: tuple[int, ...]  # channels, rows and columns, after any pooling
    has_relu: bool
    has_pool: bool

    @classmethod
    def ending_in(cls, last: ir.Node) -> Self | None:
        conv, relu, has_pool = last, None, last.op_type == "MaxPool"
        if has_pool:
            if not _has(last, kernel_shape=[2, 2], pads=[0] * 4) or attribute(last, "strides") != [2, 2]:
                return None
            relu = _sole_source(last, "Relu")
            if (source := _sole_source(relu or last, "Conv")) is None:
                return None
            conv = source
        if rank(last.inputs[0]) != 4 or not _has(conv, strides=[1, 1]):
            return None
        x, weight, bias = inputs_of(conv, 3)
        sizes = [fixed_sizes(x)[1:], fixed_sizes(weight)[2:], fixed_sizes(last.outputs[0])[1:]]
        if any(None in each for each in sizes) or any(
            i.uses() or i.is_graph_output() for i in last.outputs[1:]
        ):
            return None
        image, kernel, result = (tuple(size or 0 for size in each) for each in sizes)
        return cls(
            x, weight, bias, attribute(conv, "pads", [0] * 4), image, kernel, result, bool(relu), has_pool
        )

    def columns(self) -> Value:
        """The input, with a column for each example. A layer like this one before it has that already."""
        made = self.x.meta.get(_COLUMNS)
        return (
            op.Transpose(op.Reshape(self.x, [-1, math.prod(self.image)]), perm=[1, 0])
            if made is None
            else made
        )

    def finish(self, y: Value) -> Value:
        """The layer's output, from a row for each channel.

        Bias and ReLU keep the order of values, so they can follow the pooling.
        """
        y = y if self.bias is None else op.Add(y, op.Reshape(self.bias, [-1, 1]))
        columns = op.Reshape(op.Relu(y) if self.has_relu else y, [math.prod(self.result), -1])
        y = op.Reshape(op.Transpose(columns, perm=[1, 0]), [-1, *self.result])
        y.meta[_COLUMNS] = columns
        return y


def largest(slabs: Value, count: int, axis: int = 0) -> Value:
    """The element-wise maximum of `count` equal parts along an axis."""
    node = make_node("Max", make_node("Split", [slabs], count, axis=axis, num_outputs=count).outputs)
    node.meta[FIRST_WINS] = True
    return node.outputs[0]


def _has(node: ir.Node, **wanted: list[int]) -> bool:
    return all(attribute(node, name, value) == value for name, value in (_NEUTRAL | wanted).items())


def _sole_source(node: ir.Node, op_type: str) -> ir.Node | None:
    value: Value = node.inputs[0]
    source: ir.Node | None = value.producer()
    private = len(value.uses()) == 1 and not value.is_graph_output()
    return source if source and private and source.op_identifier() == ("", op_type, "") else None
