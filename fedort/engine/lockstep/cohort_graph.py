"""The gradient graph of several clients at once, derived from one client's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedort.core.manifest import Manifest, Parameter
from fedort.engine import kernels
from fedort.engine.lockstep.batching import (
    RULES,
    SAME_FOR_ALL,
    Batched,
    Site,
    Unsupported,
    gemm_with,
    transposed,
)
from fedort.engine.lockstep.factoring import Factoring, Term
from fedort.engine.probing import Shape
from fedort.graph.builder import KERNELS, Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol, dependents, drop_unused, reads
from fedort.store.bundle import GRADIENT, LOSS, NEXT_VALUE

CLIENTS = "fedort/clients"  # an input: their number
RESULT = "fedort/result/"  # the prefix of the outputs
# With a matrix's name, the inputs that give each client's: multiple·global + leftᵀ·diag(scales)·right.
# Its outputs are the two factors of its gradient.
MULTIPLE, LEFT, SCALES, RIGHT = (f"fedort/{part}/" for part in ("multiple", "left", "scales", "right"))
PRODUCT = "fedort/product/"  # in their place, for an input layer


@dataclass(frozen=True)
class _Matrix:
    """One of a matrix's views, for all the clients."""

    weight: Parameter
    flipped: bool
    factoring: Factoring
    is_native: bool

    def part(self, kind: str) -> Symbol:
        return Symbol(kind + self.weight.name)

    def taken(self, kind: str) -> Value:
        """A factor without its room for later steps."""
        return op.Slice(self.part(kind), [0], op.Shape(self.part(SCALES), start=2), [1])

    def times(self, x: Value, flip: bool = False) -> Value:
        """x @ W, or x @ Wᵀ."""
        flip ^= self.flipped
        (near, far), shape = (RIGHT, LEFT) if flip else (LEFT, RIGHT), self.weight.shape[:: -1 if flip else 1]
        shared = op.Gemm(op.Reshape(x, [-1, shape[0]]), self.part(""), transB=int(flip))
        if self.factoring.input_layer:
            return self.part(PRODUCT)
        if self.is_native:
            return op.LowRank(x, shared, *map(self.part, (MULTIPLE, near, SCALES, far)), domain=KERNELS)
        overlaps = op.MatMul(op.Reshape(x, [0, -1, shape[0]]), op.Transpose(self.taken(near), perm=[0, 2, 1]))
        return self._corrected(shared, overlaps, self.taken(far), op.Shape(x, end=-1), shape[1])

    def rows(self, indices: Value) -> Value:
        """W[indices]."""
        count, width = self.weight.shape
        places = _from_zero(op.Reshape(indices, [0, -1, 1]), count)
        left = op.Transpose(self.taken(LEFT), perm=[0, 2, 1])
        if self.factoring.is_table:
            overlaps = op.Cast(op.Equal(places, left), to=TensorProto.FLOAT)
        else:
            overlaps = op.GatherND(left, places, batch_dims=1)
        shared = op.Gather(self.part(""), indices)
        return self._corrected(shared, overlaps, self.taken(RIGHT), op.Shape(indices), width)

    def _corrected(self, shared: Value, overlaps: Value, far: Value, leading: Value, width: int) -> Value:
        own = op.MatMul(op.Mul(overlaps, self.part(SCALES)), far)
        total = op.Add(op.Mul(op.Reshape(shared, op.Shape(own)), self.part(MULTIPLE)), own)
        return op.Reshape(total, op.Concat(leading, [width], axis=0))


def _joined(parts: Sequence[Value]) -> Value:
    return op.Concat(*parts, axis=1) if len(parts) > 1 else parts[0]


def _from_zero(indices: Value, count: int) -> Value:
    return op.Mod(op.Cast(indices, to=TensorProto.INT64), count)


def check_operators(graph: onnx.GraphProto, per_client: set[str]) -> None:
    varying = dependents(graph, per_client, stops=SAME_FOR_ALL)
    for node in graph.node:
        if node.domain + node.op_type not in RULES and not varying.isdisjoint(reads(node)):
            raise Unsupported(f"the model trains through {node.op_type}")


def for_cohort(
    model: onnx.ModelProto,
    manifest: Manifest,
    factorings: Mapping[str, Factoring],
    shapes: Mapping[str, Shape],
) -> onnx.ModelProto:
    """The graph with a first axis for the clients in each input and output, but for the global matrices."""
    source, cohort = (
        model.graph,
        onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import),
    )
    cohort.graph.name, is_native = source.name, bool(kernels.library())
    cohort.opset_import.add(domain=KERNELS, version=1)
    cohort.graph.initializer.extend(source.initializer)
    constants = {tensor.name: tensor for tensor in source.initializer}
    values = {name: Batched(Symbol(name), len(tensor.dims), False) for name, tensor in constants.items()}
    matrices = {
        view: _Matrix(weight, flipped, factoring, is_native)
        for weight in manifest.trainable
        if (factoring := factorings.get(weight.name))
        for view, flipped in factoring.views.items()
    }
    with building_into(target := ProtoGraph(cohort.graph, "fedort/cohort/")):
        clients = target.add_input((1,), CLIENTS, TensorProto.INT64)
        for value in source.input:
            rank, per_client = len(shapes[value.name]), value.name not in factorings
            given = target.add_input(
                (None,) * (rank + per_client), value.name, value.type.tensor_type.elem_type
            )
            values[value.name] = Batched(given, rank, per_client)
        for name, factoring in factorings.items():
            if layer := factoring.input_layer:
                target.add_input((None,) * (1 + len(shapes[layer.product])), PRODUCT + name)
            for part in MULTIPLE, LEFT, SCALES, RIGHT:
                is_index = part == LEFT and factoring.is_table
                target.add_input(
                    (None,) * 3, part + name, TensorProto.INT64 if is_index else TensorProto.FLOAT
                )

        for node in _with_fused_relus(source) if is_native else source.node:
            inputs, rank = (
                [values[name] if name else None for name in node.input],
                len(shapes[node.output[0]]),
            )
            results, per_client = _rewrite(
                Site(node, inputs, rank, clients, constants), matrices, cohort.graph
            )
            values |= {
                y: Batched(v, len(shapes[y]), per_client)
                for y, v in zip(node.output, results, strict=True)
                if y
            }

        spread = Site(source.node[0], [], 0, clients, {}).spread
        outputs = {LOSS: spread(values[LOSS])}
        for p in manifest.parameters:
            if factoring := factorings.get(p.name):
                lefts = [_left(t, spread(values[t.left]), p, factoring.is_table) for t in factoring.terms]
                outputs[LEFT + p.name] = _joined(lefts)
                outputs[RIGHT + p.name] = _joined([spread(values[t.right]) for t in factoring.terms])
                if layer := factoring.input_layer:
                    del outputs[(LEFT if layer.is_left else RIGHT) + p.name]
            else:
                name = (GRADIENT if p.role == "weight" else NEXT_VALUE) + p.name
                outputs[name] = spread(values[name])
        for name, output in outputs.items():
            cohort.graph.node.add(op_type="Identity", input=[output.name], output=[RESULT + name])
            cohort.graph.output.add(name=RESULT + name)
    drop_unused(cohort.graph)
    return cohort


def _with_fused_relus(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes, with one kernel for the three passes that a Relu's gradient takes in standard operators."""
    makers = defaultdict(onnx.NodeProto, {name: node for node in graph.node for name in node.output})
    zeros = {t.name for t in graph.initializer if not t.dims and not numpy_helper.to_array(t)}
    for node in graph.node:
        if node.op_type == "Mul" and (cast := makers[node.input[1]]).op_type == "Cast":
            test = makers[cast.input[0]]
            if (
                test.op_type == "Greater"
                and test.input[1] in zeros
                and makers[test.input[0]].op_type == "Relu"
            ):
                yield helper.make_node(
                    "PointwiseGradient",
                    [node.input[0], test.input[0]],
                    node.output,
                    domain=KERNELS,
                    program=kernels.RELU,
                )
                continue
        yield node


def _rewrite(
    s: Site, matrices: Mapping[str, _Matrix], graph: onnx.GraphProto
) -> tuple[Sequence[Value], bool]:
    """What stands for a node's outputs, and whether they differ between clients."""
    node = s.node
    if node.op_type == "Gather" and (table := matrices.get(node.input[0])):
        return [table.rows(s.spread(s.inputs[1]))], True
    if node.op_type == "MatMul" and (matrix := matrices.get(node.input[1])):
        return [matrix.times(s.spread(s.x))], True
    if node.op_type == "Gemm" and (matrix := matrices.get(node.input[1])):
        rows = s.spread(transposed(s.x) if s("transA") else s.x)
        return gemm_with(s, matrix.times(rows, bool(s("transB")))), True
    if any(x and x.per_client for x in s.inputs):
        return RULES[node.domain + node.op_type](s), node.op_type not in SAME_FOR_ALL
    graph.node.append(node)
    graph.node[-1].input[:] = [x.value.name if x else "" for x in s.inputs]
    return [Symbol(name) for name in node.output], False


def _left(term: Term, left: Value, weight: Parameter, is_table: bool) -> Value:
    if not term.is_lookup:
        return left
    indices = _from_zero(op.Slice(left, [0], [1], [2]), weight.shape[0])
    return (
        indices if is_table else op.Cast(op.Equal(indices, np.arange(weight.shape[0])), to=TensorProto.FLOAT)
    )
