"""Which of the model's outputs the loss reads, and in what form."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fedort.config.settings import Loss
from fedort.core.errors import listing, shape_text, suggestion
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute
from fedort.graph.structure import REARRANGEMENTS, data_inputs, operands, upstream
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.shapes import join, shape_of
from fedort.preparation.tracing.trace import rank, shapes, trace

_SMALLEST = float(np.finfo(np.float32).tiny)
_DECISIONS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Multinomial"}
# What these put out lies between the least and the greatest of what they are given.
_WITHIN_RANGE = REARRANGEMENTS | {
    "AveragePool", "Concat", "Gather", "GlobalAveragePool", "GlobalMaxPool", "Max", "MaxPool", "Mean", "Min",
    "ReduceMax", "ReduceMean", "ReduceMin", "Resize", "Slice",
}  # fmt: skip


def choose_outputs(
    graph: ir.Graph, terms: Sequence[Loss], loss_graphs: Mapping[str, ir.Graph], class_axis: int | None
) -> tuple[list[Loss], dict[str, str]]:
    """The terms with their defaults filled in, and the tensor behind each name that they read."""
    usable = _float_outputs(graph)
    tensors = {str(value.name): str(value.name) for node in graph for value in node.outputs if value.name}
    resolved = []
    for term in terms:
        if term.output is not None and term.output not in tensors | usable:
            advice = suggestion(term.output, usable or before_post_processing(graph))
            raise Refusal(f"model.loss: it has no output or inner tensor {term.output}; {advice}")
        if term.kind in ("cross-entropy", "focal", "dice") and term.class_axis is None:
            term = replace(term, class_axis=class_axis)
        if term.output is None and not term.is_graph:
            term = replace(term, output=_only_output(graph, term, list(usable)))
        resolved.append(term)
    named = {term.output for term in resolved}
    read = named | (usable.keys() & {value.name for body in loss_graphs.values() for value in body.inputs})
    inner = {name: tensor for name, tensor in tensors.items() if name not in usable}
    return resolved, {name: tensor for name, tensor in (usable | inner).items() if name in read} or usable


def exposed_values(graph: ir.Graph, names: Sequence[str]) -> dict[str, str]:
    """The tensor behind each name of `model.expose`."""
    tensors = {str(v.name): str(v.name) for node in graph for v in node.outputs if v.name} | _float_outputs(
        graph
    )
    for name in names:
        if name not in tensors:
            raise Refusal(
                f"model.expose: it has no output or inner tensor {name}; {suggestion(name, tensors)}"
            )
    return {name: tensors[name] for name in names}


def _float_outputs(graph: ir.Graph) -> dict[str, str]:
    """The tensor to read for each float output. scikit-learn's come wrapped in a ZipMap."""
    usable = {}
    for value in graph.outputs:
        node = value.producer()
        if node is not None and node.op_type == "ZipMap":
            usable[str(value.name)] = str(node.inputs[0].name if node.inputs[0] else "")
        elif value.dtype is None or value.dtype.is_floating_point():
            usable[str(value.name)] = str(value.name)
    return usable


def _only_output(graph: ir.Graph, term: Loss, usable: Sequence[str]) -> str:
    inputs = set(data_inputs(graph))
    values = {value.name: value for value in graph.outputs}
    # Some files also put out constants, such as a version number.
    usable = [n for n in usable if any(inputs.intersection(operands(node)) for node in upstream([values[n]]))]
    if len(usable) == 1:
        return usable[0]
    choices = usable or before_post_processing(graph)
    example = f'loss = {{ kind = "{term.kind}", output = "{choices[0] if choices else "NAME"}" }}'
    if usable:
        raise Refusal(
            f"it has several outputs ({listing(usable)}), so say which the loss reads, as in {example}"
        )
    raise Refusal(f"it has no float output, so name the inner tensor that the loss reads, as in {example}")


def before_post_processing(graph: ir.Graph) -> list[str]:
    """The scores from which the graph makes its decisions, the last first."""
    return [node.inputs[0].name for node in reversed(graph) if node.op_type in _DECISIONS]  # type: ignore[misc,union-attr]


def batch_first(output: Value, name: str, first_input: Value) -> Value:
    """The output with one row for each example, as the targets have."""
    batches, samples = [shape[0] for shape in shapes(first_input)], shapes(output)
    columns = [[shape[axis] for shape in samples] for axis in range(rank(output))]
    if batches in columns:
        axis = columns.index(batches)
        return (
            op.Transpose(output, perm=[axis, *(a for a in range(rank(output)) if a != axis)])
            if axis
            else output
        )
    if columns and len(set(columns[0])) > 1 and not np.any(np.remainder(columns[0], batches)):
        return op.Reshape(output, join(shape_of(first_input, 0, 1), [-1], shape_of(output, 1)))
    raise Refusal(
        f"output {name} has no batch axis: it is {shape_text(samples[0])} for a batch of {batches[0]}. "
        "If it is the loss already, give a loss graph that passes it on"
    )


def class_logits(output: Value, axis: int, name: str) -> tuple[Value, str | None]:
    """What cross-entropy should read, and a note if that is not the output itself."""
    if (inner := without("Softmax", output)) is not None:
        if not _sums_to_one(output, axis):
            raise Refusal(
                f"output {name} ends in a Softmax over another axis than {axis}; set model.class_axis"
            )
        return inner, "Softmax"
    if _sums_to_one(output, axis):  # a Softmax in other words, such as (1 − p, p)
        return op.Log(op.Max(output, _SMALLEST)), "probabilities"
    inner = without("Sigmoid", output)
    return (output, None) if inner is None else (inner, "Sigmoid")


def binary_logits(output: Value) -> tuple[Value, str | None]:
    """What BCE should read, and a note if that is not the output itself."""
    if (inner := without("Sigmoid", output)) is not None:
        return inner, "Sigmoid"
    sums_to_one = rank(output) > 1 and shapes(output)[0][-1] > 1 and _sums_to_one(output, -1)
    if sums_to_one or _is_probability(output):
        return op.Log(op.Max(output, _SMALLEST)) - op.Log(op.Max(1.0 - output, _SMALLEST)), "probabilities"
    return output, None


def without(activation: str, value: Value) -> Value | None:
    """The value as it would be without a final activation, if it has that one."""
    node = value.producer()
    if node is None:
        return None
    if node.op_type == activation:
        return node.inputs[0]
    picks_elements = activation == "Sigmoid" and node.op_type in ("Gather", "Slice")
    picks_rows = (
        node.op_type == "Gather"
        and attribute(node, "axis", 0) % rank(node.inputs[0]) < rank(node.inputs[0]) - 1
    )
    if node.op_type not in REARRANGEMENTS and not picks_elements and not picks_rows:
        return None
    inner = without(activation, node.inputs[0])
    return None if inner is None else op(node.op_type, inner, *node.inputs[1:], **node.attributes)


def _is_probability(value: Value) -> bool:
    """Whether it comes from a Sigmoid or a Softmax, perhaps averaged over time or resized."""
    if (node := value.producer()) is None or node.op_type not in _WITHIN_RANGE:
        return node is not None and node.op_type in ("Sigmoid", "HardSigmoid", "Softmax")
    operands = node.inputs if node.op_type in ("Concat", "Max", "Mean", "Min") else node.inputs[:1]
    return all(map(_is_probability, operands))


def _sums_to_one(output: Value, axis: int) -> bool:
    return all(
        (s >= 0).all() and np.allclose(s.sum(axis), 1, atol=1e-5, rtol=0) for s in trace(output).samples
    )
