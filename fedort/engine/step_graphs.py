"""The places where a local rule can run: inside either engine's graph, or in a graph of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

from fedort.core.manifest import Manifest
from fedort.engine.fragment import Fragment, InPlaceFragment
from fedort.engine.rules import STEP_SIZE, Rule
from fedort.store.bundle import GRADIENT, GRADIENT_BUFFER, LOSS, LOSS_GRADIENT


def fuse_training(graph: onnx.GraphProto, manifest: Manifest, rule: Rule) -> Fragment:
    """Make a training graph apply the rule to the weights, in place of storing their gradients."""
    stores = _take_outputs(graph, lambda node: bool(node.input) and node.input[0].endswith(GRADIENT_BUFFER))
    gradients = {node.input[0].removesuffix(GRADIENT_BUFFER): node.input[1] for node in stores}
    statistics = [node.input[1] for node in graph.node if node.op_type == "InPlaceAccumulatorV2"]
    fragment = InPlaceFragment(graph, after=[LOSS, *gradients.values(), *statistics])
    return _fuse(graph, fragment, gradients, manifest, rule)


def fuse_portable(graph: onnx.GraphProto, manifest: Manifest, rule: Rule) -> Fragment:
    """Make a portable graph give the next weights, in place of their gradients."""
    ends = _take_outputs(graph, lambda node: node.output[0].startswith(GRADIENT))
    gradients = {node.output[0].removeprefix(GRADIENT): node.input[0] for node in ends}
    return _fuse(graph, Fragment(graph), gradients, manifest, rule)


def separate(manifest: Manifest, rule: Rule) -> tuple[onnx.ModelProto, Fragment]:
    """A graph that takes each weight and its gradient, and applies the rule."""
    opsets = [helper.make_opsetid("", 18)]
    model = helper.make_model(helper.make_graph([], "rule", [], []), ir_version=10, opset_imports=opsets)
    fragment = Fragment(model.graph)
    for weight in manifest.trainable:
        for name in (weight.name, GRADIENT + weight.name):
            model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, weight.shape))
        fragment.add_to(weight.name, rule.change(fragment, weight, GRADIENT + weight.name))
    return model, fragment


def _fuse(
    graph: onnx.GraphProto, fragment: Fragment, gradients: Mapping[str, str], manifest: Manifest, rule: Rule
) -> Fragment:
    if rule.is_plain:
        # A backward pass that starts from −lr yields the changes themselves, which saves a pass over them.
        _take(graph.initializer, lambda tensor: tensor.name == LOSS_GRADIENT)
        graph.node.append(helper.make_node("Identity", [fragment.scalar(STEP_SIZE)], [LOSS_GRADIENT]))
    for weight in manifest.trainable:
        gradient = gradients[weight.name]
        fragment.add_to(weight.name, gradient if rule.is_plain else rule.change(fragment, weight, gradient))
    return fragment


def _take_outputs(graph: onnx.GraphProto, chosen: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    """Remove these nodes, and the graph's outputs that they make."""
    nodes = _take(graph.node, chosen)
    names = {node.output[0] for node in nodes}
    _take(graph.output, lambda output: output.name in names)
    return nodes


def _take(repeated: Any, chosen: Callable[[Any], bool]) -> list[Any]:
    places = [at for at, entry in enumerate(repeated) if chosen(entry)]
    return [repeated.pop(at) for at in reversed(places)][::-1]
