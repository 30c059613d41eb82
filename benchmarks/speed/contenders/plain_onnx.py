"""Builds a model as an exporter would write it, without fedort's rewrites."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.speed.contenders.architectures import CONVOLUTIONS, DENSE


def plain_model(name: str) -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], []

    def add(kind: str, *shape: int, **attributes: object) -> None:
        inputs = [nodes[-1].output[0] if nodes else "x"]
        for part, dims in [("weight", shape), ("bias", shape[:1])] if shape else []:
            values = random.uniform(-1, 1, dims) / math.sqrt(math.prod(shape[1:]))  # as PyTorch does
            weights.append(numpy_helper.from_array(values.astype(np.float32), f"{part}{len(nodes)}"))
            inputs.append(weights[-1].name)
        nodes.append(helper.make_node(kind, inputs, [f"h{len(nodes)}"], f"{kind}{len(nodes)}", **attributes))

    for layer in CONVOLUTIONS.get(name, []):
        add("Conv", layer.outputs, layer.inputs, 5, 5, kernel_shape=[5, 5], pads=[layer.padding] * 4)
        add("Relu")
        add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    for at, layer in enumerate(DENSE[name]):
        add("Relu" if at else "Flatten")
        add("Gemm", layer.outputs, layer.inputs, alpha=1.0, beta=1.0, transB=1)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 1, 28, 28])
    logits = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, name, [x], [logits], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
