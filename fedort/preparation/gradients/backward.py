"""The backward sweep, and the table of rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe
from fedort.graph.structure import operands
from fedort.preparation.gradients.guards import unselected_infinities
from fedort.preparation.refusal import FREEZE_BEFORE, no_gradient, refuse
from fedort.preparation.tracing.trace import RANDOM, is_float

QUANTIZED = {
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul",
    "ConvInteger", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat",
}  # fmt: skip
# Their gradient is zero wherever it exists.
_FLAT = {"Floor", "Ceil", "Round", "Sign", "Hardmax", "EyeLike", "OneHot", *RANDOM}


@dataclass
class Step:
    """A node in the backward pass, with the gradients that reach it and those that its rule gives."""

    node: ir.Node
    gradients: Sequence[Value | None]  # of its outputs
    needed: Sequence[bool]  # for each operand: whether its gradient is wanted
    guarded: bool = False  # whether NaN or infinity may lie in elements that nothing selects afterwards
    results: Sequence[Value | None] = ()  # the operands' gradients, once the rule has run

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def y(self) -> Value:
        return self.node.outputs[0]

    @property
    def g(self) -> Value:
        return self.gradients[0]

    def __call__(self, name: str, default: Any = None) -> Any:
        """The value of one of the node's attributes."""
        return attribute(self.node, name, default)

    def where_selected(self, gradient: Value, g: Value | None = None) -> Value:
        """The gradient, with zero wherever none came in, even if the slope there is not finite."""
        return (
            op.Where(op.Equal(self.g if g is None else g, 0.0), 0.0, gradient) if self.guarded else gradient
        )


# Returns the first operand's gradient, or one for each operand. Those not needed are pruned afterwards.
Rule = Callable[[Step], Value | Sequence[Value | None]]
RULES: dict[str, Rule] = {}  # by an operator's domain, which is usually empty, and its type


def rule(*op_types: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys((domain + op_type for op_type in op_types), function))
        return function

    return register


def flow(nodes: Iterable[ir.Node], sources: Iterable[Value], results: Iterable[Value]) -> set[Value]:
    """The values through which a gradient passes from the results back to the sources. Nodes are in order."""
    varying, passing = set(sources), []
    for node in nodes:
        if node.op_type not in _FLAT and not varying.isdisjoint(operands(node)):
            # Quantizing would end the gradient in silence, so it counts as on the path, and is refused.
            varying.update(v for v in node.outputs if v.name and (node.op_type in QUANTIZED or is_float(v)))
            passing.append(node)
    active = varying.intersection(results)
    for node in reversed(passing):
        if not active.isdisjoint(node.outputs):
            active.update(varying.intersection(operands(node)))
    return active


def backward(
    nodes: Sequence[ir.Node], seeds: Mapping[Value, Sequence[Value]], active: Collection[Value]
) -> tuple[dict[Value, Value], list[Step]]:
    """Build the gradient of each active value from `seeds`, the gradients that reach the results."""
    parts: defaultdict[Value, list[Value]] = defaultdict(list, {v: list(gs) for v, gs in seeds.items()})

    def total(value: Value) -> Value | None:
        if len(parts[value]) > 1:
            parts[value] = [op.Sum(*parts[value])]
        return parts[value][0] if parts[value] and value in active else None

    steps, guarded = [], unselected_infinities(nodes)
    for node in reversed(nodes):
        inputs = operands(node)
        incoming = [total(value) for value in node.outputs]
        step = Step(node, incoming, [value in active for value in inputs], node in guarded)
        if any(step.needed) and any(gradient is not None for gradient in step.gradients):
            _apply_rule(step)
            steps.append(step)
            for value, needed, gradient in zip(inputs, step.needed, step.results, strict=False):
                if needed and gradient is not None:
                    parts[value].append(gradient)
    return {value: found for value in list(parts) if (found := total(value)) is not None}, steps


def _apply_rule(step: Step) -> None:
    node = step.node
    if node.op_type in QUANTIZED:
        raise refuse(
            node,
            "a quantized model has no gradient. Train the float model and quantize its export, "
            f"or {FREEZE_BEFORE}",
        )
    if (found := RULES.get(node.domain + node.op_type)) is None:
        raise no_gradient(node, "fedort has no gradient for this operator", "without it (and unoptimized)")
    with building(None, describe(node)):
        result = found(step)
    step.results = [result] if isinstance(result, ir.Value) else result
