"""RNN, GRU and LSTM as a Scan over their cell, so that one gradient rule serves every variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import INT64, attribute, attributes, inputs_of, make_node, set_attributes
from fedort.graph.rewrite import rewrite
from fedort.preparation.refusal import no_gradient
from fedort.preparation.tracing.loops import scan
from fedort.preparation.tracing.shapes import counting, filled, join, size_of
from fedort.preparation.tracing.trace import shapes

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")
_WITH_ALPHA = ("LeakyRelu", "ThresholdedRelu", "Elu", "HardSigmoid")

USUAL_CELL = "fedort.usual_cell"  # marks a Scan that is an LSTM or a GRU with none of ONNX's options

Activation = Callable[[Value], Value]


@dataclass
class _Cell:
    """One direction's recurrent part. The input's share of each gate is computed for all steps at once."""

    node: ir.Node
    weight: Value
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[Activation]

    def __call__(self, gates: Value, *states: Value) -> list[Value]:
        cells: dict[str, Callable[..., list[Value]]] = {
            "RNN": self._rnn,
            "GRU": self._gru,
            "LSTM": self._lstm,
        }
        return cells[self.node.op_type](gates, *states)

    @property
    def is_usual(self) -> bool:
        """Whether it is an LSTM or a GRU as PyTorch has them."""
        node, defaults = self.node, _DEFAULT_ACTIVATIONS[self.node.op_type]
        return (
            (node.op_type == "LSTM" or bool(attribute(node, "linear_before_reset")))
            and attribute(node, "activations", defaults) in (defaults, 2 * defaults)
            and (self.peepholes, attribute(node, "clip"), attribute(node, "input_forget", 0))
            == (None, None, 0)
        )

    def _activate(self, which: int, x: Value) -> Value:
        limit = attribute(self.node, "clip")
        return self.activations[which](x if limit is None else op.Clip(x, -limit, limit))

    def _recur(self, h: Value) -> Value:
        return op.Gemm(h, self.weight, self.bias, transB=1)

    def _rnn(self, gates: Value, h: Value) -> list[Value]:
        return [self._activate(0, gates + self._recur(h))]

    def _gru(self, gates: Value, h: Value) -> list[Value]:
        (update, reset, candidate), recurred = _parts(gates, 3), _parts(self._recur(h), 3)
        update, reset = self._activate(0, update + recurred[0]), self._activate(0, reset + recurred[1])
        if attribute(self.node, "linear_before_reset", 0):
            candidate += reset * recurred[2]
        else:
            candidate += _parts(self._recur(reset * h), 3)[2]
        return [(1.0 - update) * self._activate(1, candidate) + update * h]

    def _lstm(self, gates: Value, h: Value, c: Value) -> list[Value]:
        into, out, forget, candidate = _parts(gates + self._recur(h), 4)
        peep = _parts(self.peepholes, 3) if self.peepholes is not None else None
        into = self._activate(0, into + peep[0] * c if peep else into)
        forget = self._activate(0, forget + peep[2] * c if peep else forget)
        if attribute(self.node, "input_forget", 0):
            forget = 1.0 - into
        c = forget * c + into * self._activate(1, candidate)
        return [self._activate(0, out + peep[1] * c if peep else out) * self.activations[2](c), c]


@rewrite("recurrent layers with time as their first axis", *_DEFAULT_ACTIVATIONS, nested=True)
def time_first(node: ir.Node) -> list[Value] | None:
    """Transpose a batch-first recurrent layer, since ORT cannot run `layout = 1`."""
    if not attribute(node, "layout", 0):
        return None
    swap = partial(op.Transpose, perm=[1, 0, 2])
    inputs = [swap(x) if at in (0, 5, 6) and x is not None else x for at, x in enumerate(node.inputs)]
    set_attributes(node, {"layout": None})
    y, *states = make_node(node.op_type, inputs, len(node.outputs), **attributes(node)).outputs
    return [op.Transpose(y, perm=[2, 0, 1, 3]), *map(swap, states)]


@rewrite("recurrent layers as a Scan", *_DEFAULT_ACTIVATIONS)
def recurrent(node: ir.Node) -> list[Value]:
    x, weight, recurrence, bias, lengths, *initial, peepholes = inputs_of(node, 8)
    initial = initial[: 2 if node.op_type == "LSTM" else 1]
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards = directions[attribute(node, "direction", "forward")]
    zeros = filled(join(size_of(x, 1), [shapes(recurrence)[0][2]]), 0.0)
    activations = _activations(node, len(backwards))

    passes = []
    for at, reverse in enumerate(backwards):
        own = partial(_direction, at=at)
        input_bias, own_bias = (None, None) if bias is None else _parts(own(bias), 2)
        gates = op.MatMul(_reversed(x, lengths) if reverse else x, op.Transpose(own(weight)))
        cell = _Cell(node, own(recurrence), own_bias, own(peepholes), activations[at])
        states = [zeros if state is None else own(state) for state in initial]
        *final, outputs = _unroll(cell, gates if bias is None else gates + input_bias, states, lengths)
        passes.append([_reversed(outputs, lengths) if reverse else outputs, *final])

    return [
        op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)
        for parts, axis in zip(zip(*passes, strict=True), (1, 0, 0), strict=False)
    ]


def _unroll(cell: _Cell, gates: Value, initial: list[Value], lengths: Value | None) -> Sequence[Value]:
    """Run one direction as a Scan. Past its own length, a sequence keeps its state and emits zeros."""
    sequences = [gates]
    if lengths is not None:
        times = op.Reshape(counting(size_of(gates, 0)), [-1, 1, 1])
        sequences.append(op.Less(times, op.Reshape(op.Cast(lengths, to=INT64), [1, -1, 1])))

    def step(states: Sequence[Value], slices: Sequence[Value], _: ir.Graph) -> list[Value]:
        fresh = cell(slices[0], *states)
        if lengths is None:
            return [*fresh, fresh[0]]
        kept = [op.Where(slices[1], new, old) for new, old in zip(fresh, states, strict=True)]
        return [*kept, op.Where(slices[1], fresh[0], 0.0)]

    results = scan(step, initial, sequences)
    if cell.is_usual and lengths is None:
        results[0].producer().metadata_props[USUAL_CELL] = "1"
    return results


def _direction(stacked: Value | None, at: int) -> Value | None:
    return None if stacked is None else op.Squeeze(op.Slice(stacked, [at], [at + 1]), [0])


def _parts(x: Value, count: int) -> Sequence[Value]:
    return make_node("Split", [x], count, axis=-1, num_outputs=count).outputs


def _reversed(x: Value, lengths: Value | None) -> Value:
    if lengths is None:
        lengths = op.Expand(size_of(x, 0), size_of(x, 1))
    return op.ReverseSequence(x, op.Cast(lengths, to=INT64))


def _scaled(kind: str, alpha: float, beta: float, x: Value) -> Value:
    """The two activations that are not operators too."""
    return x * alpha + beta if kind == "affine" else op.Tanh(x * beta) * alpha


def _activations(node: ir.Node, directions: int) -> list[list[Activation]]:
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    alphas, betas = (
        iter(attribute(node, "activation_alpha", ())),
        iter(attribute(node, "activation_beta", ())),
    )
    by_lower_case = {name.lower(): name for name in _PLAIN + _WITH_ALPHA}
    functions: list[Activation] = []
    for given in attribute(node, "activations", defaults * directions):
        if given.lower() in ("affine", "scaledtanh"):
            functions.append(partial(_scaled, given.lower(), next(alphas, 1.0), next(betas, 0.0)))
            continue
        if (name := by_lower_case.get(given.lower())) is None:
            raise no_gradient(
                node, f"fedort has no gradient for its activation {given}", "with a standard one"
            )
        alpha = next(alphas, None) if name in _WITH_ALPHA else None
        functions.append(
            partial(op, name, alpha=alpha, beta=next(betas, None) if name == "HardSigmoid" else None)
        )
    return [functions[at * len(defaults) :][: len(defaults)] for at in range(directions)]
