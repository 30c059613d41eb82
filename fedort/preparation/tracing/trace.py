"""What each value looks like, learned by running the graph a node at a time on sample inputs.

ONNX's own inference gives up at the first computed Reshape. Running never does, and when it fails or
crashes, we know at which node. The samples differ in batch size and in every other free size, so a size
that is the same in all of them is fixed.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from fedort.core.arrays import Array
from fedort.engine.runtime import CPU, gist, ort, session_on, session_options
from fedort.graph.builder import IR_VERSION, KERNELS, OPSET, Value
from fedort.graph.nodes import describe
from fedort.graph.structure import captured, operands
from fedort.preparation.refusal import READ_BEFORE, Refusal, no_gradient, refuse

DOMAINS = {"": OPSET, "ai.onnx.ml": 4, "com.microsoft": 1}
RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
_SIZED_BY_VALUES = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "If"}
_PATIENCE = 30  # seconds for a loop to end on sample input

watchers: list[Callable[[str], None]] = []  # told what is about to run, in case that kills the process


class Misfit(Refusal):
    """A node fails on these samples, and might not on others."""


@dataclass(frozen=True)
class Trace:
    """What a value held when the graph ran on the samples."""

    samples: Sequence[Any]  # arrays, or lists of them; only one if it is the same for all inputs
    from_data: bool = False  # it depends on more than the inputs' shapes
    elastic: bool = False  # a size other than the batch may vary


def announce(activity: str) -> None:
    for watcher in watchers:
        watcher(activity)


def assume(value: Value, trace: Trace) -> None:
    """Set a value's trace, and forget whatever was computed from an earlier one."""
    pending = [value]
    while pending:
        if (stale := pending.pop()).meta.pop("trace", None) is not None:
            pending += [output for node in stale.consumers() for output in node.outputs]
    value.meta["trace"] = trace


def forget(graph: ir.Graph) -> None:
    for value in [*graph.initializers.values(), *(v for node in graph.all_nodes() for v in node.outputs)]:
        value.meta.pop("trace", None)


def trace(value: Value) -> Trace:
    """The value's trace, running the nodes before it if need be."""
    pending = [value]
    while pending:  # not recursive, since graphs are deep
        current = pending[-1]
        if "trace" in current.meta:
            pending.pop()
        elif (tensor := ir.convenience.get_const_tensor(current)) is not None:
            assume(current, Trace([tensor.numpy()]))
        elif (node := current.producer()) is None:
            raise Refusal(f"the model is damaged: it reads {current.name}, which nothing defines")
        elif unknown := [v for v in operands(node) if v is not None and "trace" not in v.meta]:
            pending += unknown
        else:
            _trace_node(node)
    found: Trace = value.meta["trace"]
    return found


def shapes(value: Value) -> list[tuple[int, ...]]:
    return [sample.shape for sample in trace(value).samples]


def rank(value: Value) -> int:
    return len(shapes(value)[0])


def dtype(value: Value) -> np.dtype[Any]:
    sample = trace(value).samples[0]
    return np.asarray(sample[0] if isinstance(sample, list) else sample).dtype


def is_float(value: Value) -> bool:
    return dtype(value).kind == "f"


def seen_sizes(value: Value) -> list[int | None]:
    """The sizes that all samples share. In an elastic value, that could be chance."""
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes(value), strict=True)]


def fixed_sizes(value: Value) -> list[int | None]:
    """The sizes that are certain."""
    return [None] * rank(value) if trace(value).elastic else seen_sizes(value)


def known(value: Value) -> Array | None:
    """The value, if it is the same whatever the data."""
    found = trace(value)
    first: Array = found.samples[0]
    same = all(np.array_equal(first, other) for other in found.samples[1:])
    return first if same and not found.from_data else None


def setting(node: ir.Node, at: int, default: Any = None) -> Any:
    """An input that configures the node, such as its axes, as Python numbers."""
    if at >= len(node.inputs) or node.inputs[at] is None:
        return default
    array = known(node.inputs[at])
    if array is None:
        raise no_gradient(
            node, f"its input {at} is computed from the data, and must be a constant to train", "with one"
        )
    return array.tolist()


def run_node(node: ir.Node, arguments: Sequence[Any]) -> list[Any]:
    """The outputs for one array, or None, for each of the node's operands."""
    proto = ir.serde.serialize_node(node)
    # Neutral names let like nodes share a session.
    names = [f"fedort/in/{at}" if value is not None else "" for at, value in enumerate(node.inputs)]
    proto.input[:] = names
    proto.output[:] = [(value.name and f"fedort/out/{at}") or "" for at, value in enumerate(node.outputs)]
    for field in ("name", "doc_string", "metadata_props"):
        proto.ClearField(field)
    names += [value.name for value in captured(node)]
    feeds = {name: argument for name, argument in zip(names, arguments, strict=True) if name}
    types = tuple((name, _type_of(argument).SerializeToString()) for name, argument in feeds.items())
    announce(f"running {describe(node)}")
    try:
        session = _session(proto.SerializeToString(), types)
    except Exception as error:  # ORT's errors share no narrower base
        way_out = (
            f"Export the model without it, and before any optimization or quantization, or {READ_BEFORE}"
        )
        raise refuse(
            node, f"ONNX Runtime {ort.__version__} does not support it ({gist(error)}). {way_out}"
        ) from None
    options = ort.RunOptions()
    options.log_severity_level = 4
    watchdog = threading.Timer(_PATIENCE, setattr, (options, "terminate", True))
    if node.op_type in ("Loop", "If", "Scan"):
        watchdog.start()
    try:
        results = iter(session.run(None, feeds, options))
    except Exception as error:
        if options.terminate:
            raise refuse(
                node, f"it does not end on sample input; give the loop a trip count, or {READ_BEFORE}"
            ) from None
        raise Misfit(f"{describe(node)}: it fails on sample input ({gist(error)})") from None
    finally:
        watchdog.cancel()
    return [next(results) if name else None for name in proto.output]


def _trace_node(node: ir.Node) -> None:
    traces = [Trace([None]) if value is None else trace(value) for value in operands(node)]
    count = max((len(found.samples) for found in traces), default=1)
    runs = [run_node(node, [t.samples[at % len(t.samples)] for t in traces]) for at in range(count)]
    from_data = node.op_type in RANDOM or any(found.from_data for found in traces)
    elastic = any(found.elastic for found in traces) or (from_data and _is_sized_by_values(node, traces))
    if node.op_type == "Slice":  # x[:2] has two rows in every sample, and one in a batch of one
        cut = zip(seen_sizes(node.inputs[0]), *(run[0].shape for run in runs), strict=True)
        elastic |= any(size is None and min(kept) == max(kept) > 1 for size, *kept in cut)
    for value, samples in zip(node.outputs, zip(*runs, strict=True), strict=True):
        value.meta["trace"] = Trace(samples, from_data and node.op_type not in ("Shape", "Size"), elastic)


def _is_sized_by_values(node: ir.Node, traces: list[Trace]) -> bool:
    if node.op_type in ("Slice", "Reshape", "Expand", "Tile", "Pad", "TopK", "Resize"):
        return any(found.from_data for found in traces[1:])
    return node.op_type in _SIZED_BY_VALUES or node.op_type in ("Range", "ConstantOfShape")


def _type_of(argument: Any) -> onnx.TypeProto:
    if isinstance(argument, list):
        return helper.make_sequence_type_proto(_type_of(argument[0] if argument else np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(argument.dtype), None)


@lru_cache(maxsize=1024)
def _session(node: bytes, types: tuple[tuple[str, bytes], ...]) -> Any:
    proto = onnx.NodeProto.FromString(node)
    inputs = [helper.make_value_info(name, onnx.TypeProto.FromString(kind)) for name, kind in types]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    opsets = [helper.make_opsetid(domain, version) for domain, version in (DOMAINS | {KERNELS: 1}).items()]
    graph = helper.make_graph([proto], "node", inputs, outputs)
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
    options = session_options(threads=1, optimize=False, with_kernels=proto.domain == KERNELS)
    options.enable_cpu_mem_arena = False  # or each cached session would keep the most that it ever needed
    return session_on(CPU, model.SerializeToString(), options)
