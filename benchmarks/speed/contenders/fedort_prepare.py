"""Prepares a model of many small tensors, once in each round."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fedort
from benchmarks.speed.contenders.job import Job

WIDTH = 8


def many_tensors(count: int) -> onnx.ModelProto:
    """A residual network of small dense layers, each with a weight and a bias."""
    random, nodes, weights, h = np.random.default_rng(0), [], [], "x"
    for at in range(count // 2):
        for name, shape in (f"w{at}", (WIDTH, WIDTH)), (f"b{at}", (WIDTH,)):
            weights.append(numpy_helper.from_array(random.normal(0, 0.02, shape).astype(np.float32), name))
        nodes.append(helper.make_node("Gemm", [h, f"w{at}", f"b{at}"], [f"dense{at}"], transB=1))
        nodes.append(helper.make_node("Tanh", [f"dense{at}"], [f"tanh{at}"]))
        nodes.append(helper.make_node("Add", [h, f"tanh{at}"], [h := f"h{at}"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", WIDTH]) for name in ("x", h)
    )
    graph = helper.make_graph(nodes, "many", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    job = Job.given()
    onnx.save(many_tensors(job.tensors), "model.onnx")
    job.announce(1)  # the launch
    for number in range(2, job.rounds + 1):
        fedort.prepare("model.onnx", "bundle")
        job.announce(number)
