"""Picks rows out of a model's output before its last layers compute them, so that the others cost nothing."""

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe
from fedort.graph.structure import RESHAPES
from fedort.preparation.tracing.trace import rank, shapes, trace

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast")


def rows_of(value: Value, places: Value, before_product: bool = False) -> Value:
    """The same as `value.reshape(-1, value.shape[-1])[places]`. It goes back as far as the last product."""
    node, width = value.producer(), shapes(value)[0][-1]
    if node and not before_product and trace(x := node.inputs[0]).from_data and rank(x) >= 2:
        others = [other for other in node.inputs[1:] if other is not None]
        if node.op_type in RESHAPES and shapes(x)[0][-1] == width:
            return rows_of(x, places)
        is_product = (
            node.op_type in ("MatMul", "Gemm") and rank(others[0]) == 2 and not attribute(node, "transA")
        )
        addends = others[is_product:]
        is_by_row = all(
            len(shapes(y)) == 1 and rank(y) <= 2 and shapes(y)[0][-2:-1] in ((), (1,)) for y in addends
        )
        if (
            (is_product or node.op_type in _ELEMENTWISE)
            and is_by_row
            and not any(trace(y).from_data for y in others)
        ):
            with building(None, describe(node)):
                return op(node.op_type, rows_of(x, places, is_product), *node.inputs[1:], **node.attributes)
    return op.Gather(op.Reshape(value, [-1, width]), places)
