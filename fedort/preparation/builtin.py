"""The built-in models. Their layers have PyTorch's shapes and initialisation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.core.arrays import Array
from fedort.core.errors import InputError, shape_text
from fedort.core.randomness import generator
from fedort.graph.builder import Value, make_outputs, op
from fedort.graph.nodes import FLOAT, INT64, building
from fedort.graph.structure import add_initializer
from fedort.preparation.weights.initialization import uniform

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Layers:
    """Adds named layers to a graph, with weights drawn from the seed."""

    graph: ir.Graph
    seed: int

    def given(self, name: str, **arrays: Array) -> list[Value]:
        return [add_initializer(self.graph, f"{name}.{k}", a.astype(np.float32)) for k, a in arrays.items()]

    def drawn(self, name: str, fan_in: int, **shapes: Shape) -> list[Value]:
        random = generator(self.seed, "initialize", name)
        return self.given(name, **{part: uniform(random, shape, fan_in) for part, shape in shapes.items()})

    def affine(self, name: str, *sizes: int) -> list[Value]:
        return self.drawn(name, math.prod(sizes[1:]), weight=sizes, bias=sizes[:1])

    def conv(self, name: str, x: Value, inputs: int, outputs: int, size: int, stride: int) -> Value:
        weight = self.drawn(name, inputs * size * size, weight=(outputs, inputs, size, size))
        return op.Conv(x, *weight, pads=[size // 2] * 4, strides=[stride] * 2)

    def batch_norm(self, name: str, x: Value, channels: int) -> Value:
        ones, zeros = np.ones(channels), np.zeros(channels)
        parts = self.given(name, weight=ones, bias=zeros, running_mean=zeros, running_var=ones)
        return make_outputs("BatchNormalization", [x, *parts], 3, training_mode=1)[0]

    def group_norm(self, name: str, x: Value, channels: int) -> Value:
        """With two groups, as in Reddi et al. 2021."""
        scale, bias = (
            op.Unsqueeze(v, [1, 2])
            for v in self.given(name, weight=np.ones(channels), bias=np.zeros(channels))
        )
        unit = op.InstanceNormalization(
            op.Reshape(x, [0, 2, -1]), np.ones(2, np.float32), np.zeros(2, np.float32)
        )
        return op.Reshape(unit, op.Shape(x)) * scale + bias


def _misfit(name: str, wanted: str, shape: Shape) -> InputError:
    return InputError(f"model.input_shape: {name} takes {wanted}, not {shape_text(shape)}")


def _plain(
    convolutions: Shape, padding: int, widths: Shape, layers: _Layers, h: Value, shape: Shape, classes: int
) -> Value:
    """5×5 convolutions with these channels, each with pooling, and then dense layers of these widths."""
    sizes = shape
    for number, channels in enumerate(convolutions, start=1):
        h = op.Conv(h, *layers.affine(f"conv{number}", channels, sizes[0], 5, 5), pads=[padding] * 4)
        h = op.MaxPool(op.Relu(h), kernel_shape=[2, 2], strides=[2, 2])
        sizes = (channels, *((size + 2 * padding - 4) // 2 for size in sizes[1:]))
        if len(sizes) != 3 or min(sizes) < 1:
            wanted = f"[channels, height, width] of at least {16 - 6 * padding} pixels each way"
            raise _misfit(str(layers.graph.name), wanted, shape)
    h, width = op.Flatten(h), math.prod(sizes)
    for number, next_width in enumerate((*widths, classes), start=1):
        h = op.Gemm(
            h if number == 1 else op.Relu(h), *layers.affine(f"fc{number}", next_width, width), transB=1
        )
        width = next_width
    return h


def _resnet(
    widths: Shape,
    depth: int,
    norm: Callable[..., Value],
    layers: _Layers,
    h: Value,
    shape: Shape,
    classes: int,
) -> Value:
    """He et al. 2016, with a 3×3 first layer and projection shortcuts. Its names are torchvision's."""
    if len(shape) != 3:
        raise _misfit(str(layers.graph.name), "[channels, height, width]", shape)

    def normalized(
        names: tuple[str, str], x: Value, inputs: int, outputs: int, size: int, stride: int
    ) -> Value:
        return norm(layers, names[1], layers.conv(names[0], x, inputs, outputs, size, stride), outputs)

    h, channels = op.Relu(normalized(("conv1", "bn1"), h, shape[0], widths[0], 3, 1)), widths[0]
    for stage, width in enumerate(widths, start=1):
        for block in range(depth):
            at, stride = f"layer{stage}.{block}.", 1 if width == channels else 2
            y = op.Relu(normalized((at + "conv1", at + "bn1"), h, channels, width, 3, stride))
            y = normalized((at + "conv2", at + "bn2"), y, width, width, 3, 1)
            if stride > 1:
                h = normalized((at + "downsample.0", at + "downsample.1"), h, channels, width, 1, stride)
            h, channels = op.Relu(y + h), width
    return op.Gemm(op.Flatten(op.GlobalAveragePool(h)), *layers.affine("fc", classes, channels), transB=1)


def _char_lstm(layers: _Layers, x: Value, shape: Shape, classes: int) -> Value:
    """McMahan et al. 2017: scores for the next character, at each place in a line."""
    if len(shape) != 1:
        raise _misfit("char-lstm", "[length]", shape)
    width, hidden = 8, 256
    table = generator(layers.seed, "initialize", "embedding").standard_normal((classes, width))
    h = op.Transpose(op.Gather(*layers.given("embedding", weight=table), x), perm=[1, 0, 2])
    for number, inputs in enumerate((width, hidden), start=1):
        shapes = {
            "weight_ih": (1, 4 * hidden, inputs),
            "weight_hh": (1, 4 * hidden, hidden),
            "bias": (1, 8 * hidden),
        }
        h = op.Squeeze(op.LSTM(h, *layers.drawn(f"lstm{number}", hidden, **shapes), hidden_size=hidden), [1])
    weight, bias = layers.affine("fc", classes, hidden)
    return op.MatMul(op.Transpose(h, perm=[1, 0, 2]), op.Transpose(weight)) + bias


# Each model, with its default input shape and classes.
_MODELS: dict[str, tuple[Callable[[_Layers, Value, Shape, int], Value], Shape, int]] = {
    "mlp": (partial(_plain, (), 0, (200, 200)), (1, 28, 28), 10),  # the 2NN of McMahan et al. 2017
    "linear": (partial(_plain, (), 0, ()), (1, 28, 28), 10),
    "lenet": (partial(_plain, (6, 16), 0, (120, 84)), (1, 28, 28), 10),
    "cnn": (partial(_plain, (32, 64), 2, (512,)), (1, 28, 28), 10),  # their CNN
    "resnet20": (partial(_resnet, (16, 32, 64), 3, _Layers.batch_norm), (3, 32, 32), 10),
    "resnet18-gn": (partial(_resnet, (64, 128, 256, 512), 2, _Layers.group_norm), (3, 32, 32), 10),
    "char-lstm": (_char_lstm, (80,), 90),
}


def builtin_model(settings: ModelSettings, seed: int) -> ir.Model:
    """The named model, with weights drawn from the seed."""
    assert settings.name is not None and not isinstance(settings.input_shape, dict)
    build, shape, classes = _MODELS[settings.name]
    shape, classes, is_text = settings.input_shape or shape, settings.classes or classes, build is _char_lstm
    build = build if settings.widths is None else partial(_plain, (), 0, settings.widths)
    x = ir.val("x", INT64 if is_text else FLOAT, ["batch", *shape])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 17}, name=settings.name)
    with building(graph):
        logits = build(_Layers(graph, seed), x, shape, classes)
    for number, node in enumerate(graph):
        node.name = f"{node.op_type.lower()}_{number}"
        for at, output in enumerate(node.outputs):
            output.name = f"{node.name}_{at}" if at else node.name
    logits.name, logits.dtype, logits.shape = "logits", FLOAT, ir.Shape(["batch", *shape * is_text, classes])
    graph.outputs.append(logits)
    return ir.Model(graph, ir_version=8, producer_name="fedort")
