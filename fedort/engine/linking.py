"""Links a stage of a program with the model: puts a copy of the model's graph in place of each Call."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx
from onnx import helper

from fedort.core.manifest import Manifest
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, attributes_of, drop_unused, reads, rename_reads, take
from fedort.rounds.program import CALL, SCALAR, STEP_SIZE
from fedort.store.bundle import GRADIENT, LOSS, LOSS_GRADIENT, NEXT_VALUE

# From a part's name and the values that are wanted of it, to its graph and a name for that graph.
FindPart = Callable[[str, Collection[str]], tuple[str, onnx.ModelProto]]


@dataclass(frozen=True)
class Linked:
    """A graph in standard operators whose only output is the loss, if it has one. An engine adds the rest."""

    model: onnx.ModelProto
    results: dict[str, str]  # for each input that the graph changes, the value that it is to have next


def link(stage: bytes, find: FindPart, manifest: Manifest, with_parameters: bool) -> Linked:
    """`with_parameters` keeps every parameter as an input, whether it is read or not."""
    model = onnx.load_from_string(stage)
    graph, nodes, included = model.graph, list(model.graph.node), set[str]()
    seeded = _fold_step_size(nodes)
    del graph.node[:]
    for node in nodes:
        if node.op_type != CALL:
            graph.node.append(node)
            continue
        settings = attributes_of(node)
        label, part = find(settings["part"].decode(), [name.removeprefix(node.name) for name in node.output])
        names = {tensor.name: label + tensor.name for tensor in part.graph.initializer}
        names |= {name.decode(): value for name, value in zip(settings["takes"], node.input, strict=True)}
        names |= {LOSS_GRADIENT: SCALAR + STEP_SIZE} if node.name in seeded else {}
        _copy_nodes(part.graph, graph, names, node.name, is_first=not included)
        if label not in included:
            included.add(label)
            _include(part, model, label)

    results = _take_results(graph)
    drop_unused(graph, spared=results.values())
    changed = {p.name: p.shape for p in manifest.parameters if with_parameters or p.name in results}
    take(graph.input, lambda value: value.name in changed)
    graph.input.extend(
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in changed.items()
    )
    return Linked(model, results)


def add_outputs(linked: Linked) -> dict[str, str]:
    """Put out each result. Returns, for each output, the tensor whose next value it is."""
    graph, outputs = linked.model.graph, dict[str, str]()
    computed = {name for node in graph.node for name in node.output}
    with building_into(target := ProtoGraph(graph, "fedort/output/")):
        for name, value in linked.results.items():
            output = (
                Symbol(value) if value in computed and value not in outputs else op.Identity(Symbol(value))
            )
            target.add_output(output)
            outputs[output.name] = name
    return outputs


def _fold_step_size(nodes: list[onnx.NodeProto]) -> set[str]:
    """Drop the products with −lr, wherever they are all that reads a gradient. Returns those Calls' names.

    A backward pass that starts from −lr yields the changes themselves, which saves a pass over them.
    """
    uses, seeded = Counter(name for node in nodes for name in reads(node)), set()
    products = {n.input[0]: n for n in nodes if n.op_type == "Mul" and n.input[1] == SCALAR + STEP_SIZE}
    for call in (node for node in nodes if node.op_type == CALL):
        gradients = [name for name in call.output if name.startswith(call.name + GRADIENT) and uses[name]]
        if gradients and all(name in products and uses[name] == 1 for name in gradients):
            seeded.add(call.name)
            for name in gradients:
                products[name].op_type = "Identity"
                del products[name].input[1]
    return seeded


def _copy_nodes(
    source: onnx.GraphProto, graph: onnx.GraphProto, names: dict[str, str], prefix: str, is_first: bool
) -> None:
    start = len(graph.node)
    graph.node.extend(source.node)
    for node in graph.node[start:]:
        rename_reads(node, names)
        names |= {name: prefix + name for name in node.output if name}
        node.output[:] = [name and prefix + name for name in node.output]
        if node.name and not is_first:  # ORT's messages should name the user's own nodes where they can
            node.name = prefix + node.name


def _include(part: onnx.ModelProto, model: onnx.ModelProto, label: str) -> None:
    """Add a part's constants, inputs and operator sets, which all its copies share."""
    graph = model.graph
    for tensor in part.graph.initializer:
        graph.initializer.append(tensor)
        graph.initializer[-1].name = label + tensor.name
    theirs = {value.name for value in part.graph.input}
    take(graph.input, lambda value: value.name in theirs)  # the part's say more of a batch's shapes
    graph.input.extend(part.graph.input)
    domains = {entry.domain for entry in model.opset_import}
    model.opset_import.extend(entry for entry in part.opset_import if entry.domain not in domains)


def _take_results(graph: onnx.GraphProto) -> dict[str, str]:
    """Remove the Identity nodes and all outputs but the loss. Returns each changed input's next value."""
    sources: dict[str, str] = {}
    for node in graph.node:
        rename_reads(node, sources)
        if node.op_type == "Identity" and node.output[0] != LOSS:
            sources[node.output[0]] = node.input[0]
    take(graph.node, lambda node: node.op_type == "Identity" and node.output[0] != LOSS)
    outputs = take(graph.output, lambda output: output.name != LOSS)
    results = {output.name.removeprefix(NEXT_VALUE): sources[output.name] for output in outputs}
    return {name: value for name, value in results.items() if value != name}
