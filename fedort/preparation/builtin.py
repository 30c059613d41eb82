"""The built-in models. Their layers have PyTorch's shapes and initialisation."""

import math

import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.core.errors import InputError, shape_text
from fedort.core.randomness import generator
from fedort.graph.builder import Value, op
from fedort.graph.nodes import FLOAT, building
from fedort.graph.structure import add_initializer
from fedort.preparation.weights.initialization import uniform

# The channels of each 5×5 convolution, their padding, and the widths of the hidden dense layers.
_ARCHITECTURES: dict[str, tuple[tuple[int, ...], int, tuple[int, ...]]] = {
    "mlp": ((), 0, (200, 200)),  # the 2NN of McMahan et al. 2017
    "lenet": ((6, 16), 0, (120, 84)),
    "cnn": ((32, 64), 2, (512,)),  # their CNN
}


def builtin_model(settings: ModelSettings, seed: int) -> ir.Model:
    """The named model, with weights drawn from the seed."""
    assert settings.name is not None and not isinstance(settings.input_shape, dict)
    convolutions, padding, widths = _ARCHITECTURES[settings.name]
    shape, classes = settings.input_shape or (1, 28, 28), settings.classes or 10
    x = ir.val("x", FLOAT, ["batch", *shape])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 17}, name=settings.name)

    def layer(name: str, *sizes: int) -> list[Value]:
        random, fan_in = generator(seed, "initialize", name), math.prod(sizes[1:])
        return [
            add_initializer(graph, f"{name}.{part}", uniform(random, dims, fan_in))
            for part, dims in (("weight", sizes), ("bias", sizes[:1]))
        ]

    with building(graph):
        h, sizes = x, shape
        for number, channels in enumerate(convolutions, start=1):
            h = op.Conv(h, *layer(f"conv{number}", channels, sizes[0], 5, 5), pads=[padding] * 4)
            h = op.MaxPool(op.Relu(h), kernel_shape=[2, 2], strides=[2, 2])
            sizes = (channels, *((size + 2 * padding - 4) // 2 for size in sizes[1:]))
            if len(sizes) != 3 or min(sizes) < 1:
                raise InputError(
                    f"model.input_shape: {settings.name} takes [channels, height, width] of at least "
                    f"{16 - 6 * padding} pixels each way, not {shape_text(shape)}"
                )
        h, width = op.Flatten(h), math.prod(sizes)
        for number, next_width in enumerate((*widths, classes), start=1):
            h = op.Gemm(h if number == 1 else op.Relu(h), *layer(f"fc{number}", next_width, width), transB=1)
            width = next_width
    for number, node in enumerate(graph):
        node.name = node.outputs[0].name = f"{node.op_type.lower()}_{number}"
    h.name, h.dtype, h.shape = "logits", FLOAT, ir.Shape(["batch", classes])
    graph.outputs.append(h)
    return ir.Model(graph, ir_version=8, producer_name="fedort")
