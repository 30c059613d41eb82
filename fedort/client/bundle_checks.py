"""Safety checks on a downloaded bundle, since a device does not trust its server."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from fedort.core.errors import FedortError
from fedort.core.manifest import Manifest
from fedort.graph.builder import KERNELS
from fedort.metrics.statistics import MAX_SIZE, Layout
from fedort.rounds.messages import Wanted
from fedort.rounds.program import CALL
from fedort.store.bundle import CONSTANTS, Bundle

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", KERNELS)
# ORT's operators that run code, open files or talk to other processes.
_REACHING = ("PythonOp", "ATen", "Triton", "EPContext", "Snpe", "Send", "Recv", "Yield", "Nccl", "WaitEvent")


def _refusal(cause: str) -> FedortError:
    return FedortError(f"the server's bundle is refused: {cause}")


def check_size(what: str, size: int, limit: int) -> None:
    """Refuse a part of the bundle that is larger than `--max-bytes`."""
    if size > limit:
        raise _refusal(f"its {what} would take {size:,} bytes, and --max-bytes is {limit:,}")


def check_bundle(bundle: Bundle, names: list[str], max_bytes: int) -> None:
    """Refuse an inconsistent or oversized manifest, and graphs that could reach outside the bundle."""
    manifest = bundle.manifest
    packed = Manifest.pack((p.name, p.shape, p.role) for p in manifest.parameters)
    if manifest != packed or any(size < 0 for p in manifest.parameters for size in p.shape):
        raise _refusal("its manifest is inconsistent")
    check_size("weights", 4 * manifest.size, max_bytes)
    for name in names:
        if name.endswith(".onnx"):
            check_graph(name, (bundle.folder / name).read_bytes())


def check_wanted(wanted: Wanted | None, bundle: Bundle) -> None:
    """Refuse to gather statistics without bound, or to run a metric's graph that could reach outside."""
    if wanted and (what := bundle.index.prediction) and (wanted.statistics or wanted.formulas):
        if Layout(what, wanted).size > MAX_SIZE:
            raise _refusal(f"its metrics would take over {MAX_SIZE:,} numbers")
        for graph in wanted.formulas:
            check_graph("a metric", graph)


def check_graph(name: str, content: bytes, may_call: bool = False) -> None:
    """Refuse a graph that could reach outside the bundle. A program's stage may call the model."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise _refusal(f"{name} is not ONNX") from None
    local = {function.domain for function in model.functions}
    for part in _parts(model):
        if isinstance(part, onnx.TensorProto):
            places = [entry.value for entry in part.external_data if entry.key == "location"]
            if set(places) - {CONSTANTS}:
                raise _refusal(f"{name} refers to a file outside the bundle: {places!r:.200}")
        elif may_call and isinstance(part, onnx.NodeProto) and part.op_type == CALL:
            continue
        elif isinstance(part, onnx.NodeProto) and (
            part.op_type.startswith(_REACHING) or part.domain not in (*_DOMAINS, *local)
        ):
            raise _refusal(f"{name} has an operator that could reach outside it: {part.op_type!r:.200}")


def _parts(message: Message) -> Iterator[Message]:
    """Every nested protobuf message, so that no subgraph, function or attribute is overlooked."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            if not isinstance(value, Message) or message.HasField(field.name):
                for inner in [value] if isinstance(value, Message) else value:
                    yield from _parts(inner)
