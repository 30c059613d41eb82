"""fedort's own operators, each of which has another for its gradient. Their channels are last."""

from collections.abc import Sequence

from fedort.engine.kernels import RELU
from fedort.graph.builder import KERNELS, Operand, Value, make_outputs, op
from fedort.graph.nodes import attributes, inputs_of
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.tracing.shapes import zeros_like
from fedort.preparation.tracing.trace import shapes


def _gradient(s: Step, kind: str, *inputs: Operand, outputs: int = 1) -> Sequence[Value]:
    """A node with the attributes of the one that it differentiates."""
    given = [value for value in inputs if value is not None]
    return make_outputs(s.node.op_type + kind, given, outputs, KERNELS, **attributes(s.node))


@rule("Conv", domain=KERNELS)
def conv(s: Step) -> list[Value]:
    g = op.PointwiseGradient(s.g, s.y, domain=KERNELS, program=RELU) if s("relu") else s.g
    products = [_gradient(s, kind, g, *s.node.inputs[:2])[0] for kind in ("InputGradient", "WeightGradient")]
    return [*products, op.ReduceSum(op.Flatten(g, axis=-1), [0], keepdims=0)]


@rule("MaxPool", "Pointwise", domain=KERNELS)
def from_input(s: Step) -> Value:
    return s.where_selected(_gradient(s, "Gradient", s.g, s.x)[0])


@rule("Normalize", domain=KERNELS)
def normalize(s: Step) -> Sequence[Value]:
    *affine, residual = inputs_of(s.node, 4)
    return _gradient(s, "Gradient", s.g, *affine, *s.node.outputs[1:], residual, outputs=4)


@rule("LayerNormalization", domain=KERNELS)
def layer_norm(s: Step) -> Sequence[Value]:
    return _gradient(s, "Gradient", s.g, *s.node.inputs[:2], outputs=3)


@rule("LogLikelihood", domain=KERNELS)
def log_likelihood(s: Step) -> Sequence[Value]:
    return _gradient(s, "Gradient", s.g, *s.node.inputs, s.node.outputs[1])


@rule("Recurrent", domain=KERNELS)
def recurrent(s: Step) -> list[Value]:
    (_, weight, _, initial), (y, _, saved) = s.node.inputs, s.node.outputs
    incoming = [
        zeros_like(value) if g is None else g for value, g in zip((y, initial), s.gradients, strict=False)
    ]
    of_gates, of_initial, of_products = _gradient(s, "Gradient", *incoming, saved, weight, outputs=3)
    gates, hidden = shapes(weight)[0]
    rows = op.Flatten(of_gates if gates == 4 * hidden else of_products, axis=-1)
    first = op.Unsqueeze(op.Slice(initial, [0], [hidden], [1]), [0])
    before = op.Flatten(op.Concat(first, op.Slice(y, [0], [-1]), axis=0), axis=-1)
    return [of_gates, op.Gemm(rows, before, transA=1), op.ReduceSum(rows, [0], keepdims=0), of_initial]
