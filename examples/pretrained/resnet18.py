"""Federate a pretrained ResNet-18, with a new head, on a tenth of Fashion-MNIST.

Usage: pip install huggingface_hub && python examples/pretrained/resnet18.py FOLDER

The weights are published for PyTorch only. This builds the ONNX graph itself, to avoid needing PyTorch.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from before_and_after import federate
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from fedort.data.formats.fashion_mnist import read_fashion_mnist


def resnet18(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """ResNet-18 for 28×28 grey images, which it enlarges and normalizes as for ImageNet."""
    nodes = []
    weights = {name: array for name, array in weights.items() if array.dtype == np.float32} | {
        "scales": np.array([1, 1, 4, 4], np.float32),
        "mean": np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1),
        "std": np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1),
    }

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{op}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv_norm(x: str, conv: str, norm: str, stride: int) -> str:
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        return add(
            "BatchNormalization",
            x,
            *(f"{norm}.{p}" for p in ("weight", "bias", "running_mean", "running_var")),
        )

    x = add("Div", add("Sub", add("Resize", "image", "", "scales", mode="linear"), "mean"), "std")
    x = add(
        "MaxPool",
        add("Relu", conv_norm(x, "conv1", "bn1", 2)),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    )
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = add("Relu", conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = add("Relu", add("Add", x, y))
    logits = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, 28, 28])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    published = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    onnx.save(resnet18(load_file(published)), folder / "resnet18.onnx")
    for split, count in (("train", 6000), ("test", 2000)):
        data = read_fashion_mnist(split, None)
        np.savez(folder / f"{split}.npz", x=data["x"][:count], y=data["y"][:count])
    federate(Path(__file__).with_suffix(".toml"), folder)
