"""A function of one tensor's elements, however it is spelled, as a short program for one kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from fedort.engine.kernels import OPERATIONS
from fedort.graph.builder import KERNELS, Value, op
from fedort.graph.nodes import attribute, inputs_of
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import literal
from fedort.preparation.native.rows import is_large
from fedort.preparation.tracing.trace import dtype, shapes

_MAX_INSTRUCTIONS = 32

Register = int
Term = Register | float


@dataclass
class _Program:
    """Instruction i writes register i + 1. Register 0 is the input."""

    instructions: list[int] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)

    def __call__(self, operation: str, a: Term = 0, b: Term = 0, constant: float = 0.0) -> Register:
        registers = [self("Constant", constant=x) if isinstance(x, float) else x for x in (a, b)]
        self.instructions += [OPERATIONS.index(operation), *registers]
        self.constants.append(constant)
        return len(self.constants)


def _hard_sigmoid(do: _Program, x: Term, alpha: float, beta: float) -> Register:
    return do("Clip", do("Add", do("Mul", x, alpha), beta), 0.0, 1.0)


def _gelu(do: _Program, node: ir.Node, x: Term) -> Register:
    if attribute(node, "approximate") == "tanh":
        cubic = do("Mul", x, do("Add", do("Mul", do("Mul", x, x), 0.044715), 1.0))
        step = do("Tanh", do("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = do("Erf", do("Mul", x, math.sqrt(0.5)))
    return do("Mul", do("Mul", x, 0.5), do("Add", step, 1.0))


def _clip(do: _Program, node: ir.Node, x: Term, *_: Term) -> Register:
    low, high = bounds(node) or (math.nan, math.nan)
    return do("Clip", x, low, high)


def _power(do: _Program, node: ir.Node, x: Term, exponent: Term) -> Register:
    return do("Mul", x, x if exponent == 2 else do("Mul", x, x))


_SPELLINGS: dict[str, Callable[..., Register]] = {
    **dict.fromkeys(
        ("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Tanh", "Erf"),
        lambda do, node, *x: do(node.op_type, *x),
    ),
    "Clip": _clip,
    "Gelu": _gelu,
    "Pow": _power,
    "HardSigmoid": lambda do, n, x: _hard_sigmoid(
        do, x, attribute(n, "alpha", 0.2), attribute(n, "beta", 0.5)
    ),
    "HardSwish": lambda do, node, x: do("Mul", x, _hard_sigmoid(do, x, 1 / 6, 0.5)),
}
_CHEAP = {"Add", "Sub", "Mul", "Div", "Pow", "Relu"}  # ORT's own do as well, if there is nothing else


def scalar(value: Value | None) -> float | None:
    """The value, if it is a constant of one element."""
    array = literal(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def bounds(node: ir.Node) -> tuple[float, float] | None:
    """A Clip's or a Relu's bounds, if they are constants."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    _, low, high = inputs_of(node, 3)
    least, most = -math.inf if low is None else scalar(low), math.inf if high is None else scalar(high)
    return None if least is None or most is None else (least, most)


def _chain(last: ir.Node) -> tuple[Value, list[ir.Node]] | None:
    """The one tensor that the node is a function of, and the nodes from there, if it can be in a program."""
    is_known = last.op_type in _SPELLINGS and not last.domain and dtype(last.outputs[0]) == "float32"
    if not is_known or (last.op_type == "Clip" and not bounds(last)):
        return None
    if last.op_type in ("Div", "Pow"):  # which could otherwise give NaN
        second = scalar(last.inputs[1])
        if not second or (last.op_type == "Pow" and second not in (2, 3)):
            return None
    if "chain" not in last.meta:
        tensors = [x for x in last.inputs if x is not None and scalar(x) is None]
        chains = [((maker := x.producer()) and _chain(maker)) or (x, []) for x in tensors]
        nodes = list(dict.fromkeys(node for _, before in chains for node in before))
        is_one = len({source for source, _ in chains}) == 1 and shapes(tensors[0]) == shapes(last.outputs[0])
        last.meta["chain"] = (
            (chains[0][0], [*nodes, last]) if is_one and len(nodes) < _MAX_INSTRUCTIONS else None
        )
    return last.meta["chain"]  # type: ignore[no-any-return]


@rewrite("activations in a native kernel", *_SPELLINGS)
def pointwise(last: ir.Node) -> Value | None:
    if not (chain := _chain(last)) or not is_large(y := last.outputs[0]):
        return None
    x, nodes = chain
    goes_on = not y.is_graph_output() and all(_chain(later) for later in y.consumers())
    if goes_on or all(node.op_type in _CHEAP for node in nodes):
        return None
    program, registers = _Program(), {x: 0}
    for node in nodes:
        terms = [registers.get(value, scalar(value)) for value in node.inputs]
        if None in terms and node.op_type != "Clip":  # a part of the chain has been replaced already
            return None
        registers[node.outputs[0]] = _SPELLINGS[node.op_type](program, node, *terms)
    if len(program.constants) > _MAX_INSTRUCTIONS:
        return None
    return op.Pointwise(x, domain=KERNELS, program=program.instructions, constants=program.constants)
