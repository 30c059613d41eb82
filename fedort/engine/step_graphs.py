"""The places where a local rule can run: inside either engine's graph, or in a graph of its own."""

from collections.abc import Mapping

import onnx
from onnx import helper

from fedort.core.manifest import Manifest
from fedort.engine.fragment import Fragment, InPlaceFragment
from fedort.engine.rules import STEP_SIZE, Rule
from fedort.graph.builder import IR_VERSION, building_into
from fedort.graph.proto import Symbol, take, take_outputs
from fedort.store.bundle import GRADIENT, GRADIENT_BUFFER, LOSS, LOSS_GRADIENT


def fuse_training(graph: onnx.GraphProto, manifest: Manifest, rule: Rule) -> Fragment:
    """Make an in-place graph apply the rule to the weights, instead of storing their gradients."""
    stores = take_outputs(graph, lambda node: bool(node.input) and node.input[0].endswith(GRADIENT_BUFFER))
    gradients = {node.input[0].removesuffix(GRADIENT_BUFFER): node.input[1] for node in stores}
    statistics = [node.input[1] for node in graph.node if node.op_type == "InPlaceAccumulatorV2"]
    return _fuse(InPlaceFragment(graph, [LOSS, *gradients.values(), *statistics]), gradients, manifest, rule)


def fuse_portable(graph: onnx.GraphProto, manifest: Manifest, rule: Rule) -> Fragment:
    """Make a portable graph give the next weights, instead of their gradients."""
    ends = take_outputs(graph, lambda node: node.output[0].startswith(GRADIENT))
    gradients = {node.output[0].removeprefix(GRADIENT): node.input[0] for node in ends}
    return _fuse(Fragment(graph), gradients, manifest, rule)


def separate(manifest: Manifest, rule: Rule) -> tuple[onnx.ModelProto, Fragment]:
    """A graph that takes each weight and its gradient, and applies the rule."""
    graph, opsets = helper.make_graph([], "rule", [], []), [helper.make_opsetid("", 18)]
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
    with building_into(fragment := Fragment(model.graph)):
        for p in manifest.trainable:
            weight, gradient = (fragment.add_input(p.shape, name) for name in (p.name, GRADIENT + p.name))
            fragment.add_to(weight, rule.change(fragment, p, gradient))
    return model, fragment


def _fuse(fragment: Fragment, gradients: Mapping[str, str], manifest: Manifest, rule: Rule) -> Fragment:
    if rule.is_plain:
        # A backward pass that starts from −lr yields the changes themselves, which saves a pass over them.
        take(fragment.graph.initializer, lambda tensor: tensor.name == LOSS_GRADIENT)
        step_size = fragment.scalar(STEP_SIZE).name
        fragment.graph.node.append(helper.make_node("Identity", [step_size], [LOSS_GRADIENT]))
    with building_into(fragment):
        for p in manifest.trainable:
            gradient = Symbol(gradients[p.name])
            fragment.add_to(Symbol(p.name), gradient if rule.is_plain else rule.change(fragment, p, gradient))
    return fragment
