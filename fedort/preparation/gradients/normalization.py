"""y = scale · (x − mean) / √(variance + ε) + bias, over one set of axes or another."""

from fedort.graph.builder import Value, op
from fedort.graph.nodes import inputs_of
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.tracing.shapes import along, count_of, unbroadcast, zeros_like
from fedort.preparation.tracing.trace import rank

BATCH_STATISTICS = "fedort.batch_statistics"  # marks a BatchNormalization whose statistics are its input's


def _standardized(x: Value, axes: list[int], epsilon: float) -> tuple[Value, Value]:
    """x with zero mean and unit variance, and the factor that it was scaled by."""
    centred = x - op.ReduceMean(x, axes)
    factor = op.Reciprocal(op.Sqrt(op.ReduceMean(centred * centred, axes) + epsilon))
    return centred * factor, factor


def _through_statistics(g: Value, unit: Value, axes: list[int]) -> Value:
    """What is left of a gradient once the mean and the variance have taken their parts."""
    return g - op.ReduceMean(g, axes) - unit * op.ReduceMean(g * unit, axes)


@rule("LayerNormalization")
def layer_norm(s: Step) -> list[Value | None]:
    x, scale, bias = inputs_of(s.node, 3)
    axes = list(range(s("axis", -1) % rank(x), rank(x)))
    unit, factor = _standardized(x, axes, s("epsilon", 1e-5))
    g, of_mean, of_factor = [*s.gradients, None, None][:3]
    g = zeros_like(x) if g is None else g
    of_input = _through_statistics(g * scale, unit, axes) * factor
    if of_mean is not None:
        of_input += of_mean / count_of(x, axes)
    if of_factor is not None:
        of_input -= of_factor * factor * factor * unit / count_of(x, axes)
    return [of_input, unbroadcast(g * unit, scale, s.y), None if bias is None else unbroadcast(g, bias, s.y)]


@rule("InstanceNormalization")
def instance_norm(s: Step) -> list[Value]:
    axes = list(range(2, rank(s.x)))
    unit, factor = _standardized(s.x, axes, s("epsilon", 1e-5))
    return [
        _through_statistics(s.g, unit, axes) * (factor * along(s.node.inputs[1], 1, rank(s.x))),
        op.ReduceSum(s.g * unit, [0, *axes], keepdims=0),
        op.ReduceSum(s.g, [0, *axes], keepdims=0),
    ]


@rule("BatchNormalization")
def batch_norm(s: Step) -> list[Value]:
    x, scale, _, mean, variance = s.node.inputs
    axes = [0, *range(2, rank(x))]

    def per_channel(vector: Value) -> Value:
        return along(vector, 1, rank(x))

    factor = op.Reciprocal(op.Sqrt(variance + s("epsilon", 1e-5)))
    centred = x - per_channel(mean)
    of_bias = op.ReduceSum(s.g, axes, keepdims=0)
    of_scale = op.ReduceSum(s.g * centred, axes, keepdims=0) * factor
    if BATCH_STATISTICS not in s.node.metadata_props:
        of_statistics = [-(of_bias * scale * factor), -0.5 * of_scale * scale * factor * factor]
        return [s.g * per_channel(scale * factor), of_scale, of_bias, *of_statistics]
    count = count_of(x, axes)
    g = s.g - per_channel(of_bias / count) - centred * per_channel(of_scale * factor / count)
    return [g * per_channel(scale * factor), of_scale, of_bias]
