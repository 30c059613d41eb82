"""The part of a model before its first trained weight, computed once for each example and remembered."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper

from fedort.core.arrays import Array
from fedort.engine.compute import Compute
from fedort.engine.graph_files import graph_session
from fedort.engine.probing import Shape, giving, made_up, probe_shapes
from fedort.engine.runtime import in_turn
from fedort.graph.proto import dependents, drop_unused, reads, take
from fedort.store.bundle import Bundle

MAX_BYTES = 2**29  # that one front remembers. What comes later is computed each time
_ENTRY_BYTES = 256  # Python's own, for each array
_PRODUCTS = ("Conv", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "QLinearConv", "QLinearMatMul")  # as prefixes
# Remembering an example costs about as much as these multiplications: in all, and for each value.
_OVERHEAD, _PER_VALUE = 100_000, 20
_LEAST_SHARE = 0.01  # of the products, below which a front saves too little
# These give an example the same bits wherever it stands in a batch of two or more.
_ROW_BY_ROW = {
    "Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Flatten", "Gather", "Gemm", "Identity",
    "LeakyRelu", "MatMul", "Mul", "Relu", "Reshape", "Sub", "Transpose",
}  # fmt: skip


class FrozenFront:
    """Adds the front's results to a batch. It knows an example by a hash of its inputs.

    A result must not depend on which examples happened to be remembered. So unless the front's operators
    make no difference between the rows of a batch, new examples are computed one at a time.
    """

    def __init__(self, session: Any, together: bool) -> None:
        self._session, self._together = session, together
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = [value.name for value in session.get_outputs()]
        self._known: dict[bytes, Sequence[Array]] = {}
        self._room = MAX_BYTES

    def __call__(self, batch: Mapping[str, Array], remember: bool = True) -> dict[str, Array]:
        inputs = [np.ascontiguousarray(batch[name]) for name in self._inputs]
        results = self._recall(inputs) if remember else self._run(inputs)
        return {**batch, **dict(zip(self._outputs, results, strict=True))}

    @in_turn
    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self._session.run(None, dict(zip(self._inputs, inputs, strict=True))))

    def _recall(self, inputs: Sequence[Array]) -> list[Array]:
        digest, shapes = xxhash.xxh3_128_digest, repr([array.shape[1:] for array in inputs]).encode()
        keys = [
            shapes + b"".join(digest(x[at : at + 1].data) for x in inputs) for at in range(len(inputs[0]))
        ]
        found = {key: self._known[key] for key in keys if key in self._known}
        new = [at for at, key in enumerate(keys) if key not in found]
        for rows in [new * (1 + (len(new) == 1))] if self._together and new else ([at] for at in new):
            results = self._run([array[rows] for array in inputs])
            for at, *parts in zip(rows, *results, strict=True):
                found[keys[at]] = parts = [np.array(part) for part in parts]
                if (size := sum(part.nbytes + _ENTRY_BYTES for part in parts)) <= self._room:
                    self._known[keys[at]], self._room = parts, self._room - size
        return [np.stack(parts) for parts in zip(*(found[key] for key in keys), strict=True)]


def cut_front(
    model: onnx.ModelProto, bundle: Bundle, compute: Compute, spared: Collection[str] = ()
) -> FrozenFront | None:
    """Take the front out of the graph, if it is worth remembering. Its results become the graph's inputs.

    `spared` names values that are needed beside the graph's outputs.
    """
    graph, fields = model.graph, {field.name for field in bundle.signature}
    varying = dependents(graph, {value.name for value in graph.input} - fields)
    frozen = dependents(graph, fields) - varying
    products = [n for n in graph.node if n.op_type.startswith(_PRODUCTS) and not frozen.isdisjoint(n.output)]
    if _LEAST_SHARE * sum(node.op_type.startswith(_PRODUCTS) for node in graph.node) >= len(products):
        return None
    kept = [*spared, *(value.name for value in graph.output)]
    read = [
        *kept,
        *(name for node in graph.node if not varying.isdisjoint(node.output) for name in reads(node)),
    ]
    costly = dependents(graph, {name for node in products for name in node.output}) & frozen
    whole, batch = (
        giving(model, dict.fromkeys(name for name in read if name in costly)),
        made_up(bundle, 3).arrays,
    )
    first = {name: array[:1] for name, array in batch.items()}
    try:
        three, one = probe_shapes(whole, bundle, batch), probe_shapes(whole, bundle, first)
        features = _per_example(whole.graph, costly, three, one)
        front = giving(model, features)
        work = sum(_work(node, one) for node in front.graph.node if node.op_type.startswith(_PRODUCTS))
        values = sum(math.prod(one[value.name]) for value in [*front.graph.input, *front.graph.output])
        if work < _OVERHEAD + _PER_VALUE * values:
            return None
        is_exact = all(node.op_type in _ROW_BY_ROW for node in front.graph.node)
        found = FrozenFront(graph_session(front, bundle, compute), is_exact or compute.gpu is not None)
        together, alone = found(batch, remember=False), found(first, remember=False)
    except Exception:  # ORT's errors share no narrower base, and a model may refuse made-up data
        return None
    if not all(_agree(together[name][:1], alone[name]) for name in features):  # it mixes examples
        return None
    _feed_in(
        graph, {name: alone[name] for name in features}, [*kept, *varying & {x.name for x in graph.input}]
    )
    return found


def _per_example(
    graph: onnx.GraphProto, costly: set[str], three: Mapping[str, Shape], one: Mapping[str, Shape]
) -> list[str]:
    """The last costly values on the way to the outputs that have a row for each example."""
    wanted, features = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        needed = [name for name in node.output if name in wanted and name in costly]
        if all(one[name][:1] == (1,) and three[name] == (3, *one[name][1:]) for name in needed):
            features += needed
        else:
            wanted.update(reads(node))
    return features


def _work(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> int:
    """About how many multiplications a product takes."""
    weight = max((shapes[name] for name in node.input[1:] if name), key=math.prod)
    result = max((shapes[name] for name in node.output if name), key=math.prod)
    if "Conv" in node.op_type:
        return math.prod(result) * math.prod(weight[1:])
    return math.prod(result[:-1]) * math.prod(weight[-2:])


def _agree(a: Array, b: Array) -> bool:
    return np.allclose(a, b, rtol=0, atol=1e-4 * np.abs(b[np.isfinite(b)].astype(float)).max(initial=0))


def _feed_in(graph: onnx.GraphProto, samples: Mapping[str, Array], spared: Collection[str]) -> None:
    take(graph.node, lambda node: not samples.keys().isdisjoint(node.output))
    for name, sample in samples.items():
        kind = helper.np_dtype_to_tensor_dtype(sample.dtype)
        graph.input.insert(0, helper.make_tensor_value_info(name, kind, [None] * sample.ndim))
    drop_unused(graph, spared)
