"""What PyTorch's dynamo exporter, or fedort's export of a module, records of each initializer's origin."""

import re

import onnx_ir as ir

from fedort.graph.builder import Value

ROLE = "fedort.role"  # "weight", "frozen" or "constant"
PADDING_ROW = "fedort.padding_idx"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def declared_kind(value: Value) -> str | None:
    """PARAMETER, BUFFER or CONSTANT_TENSOR, if the module had this very tensor."""
    return value.metadata_props.get(_KIND)  # type: ignore[no-any-return]


def recorded_role(value: Value) -> str | None:
    """The role that this tensor had in a module which fedort exported."""
    return value.metadata_props.get(ROLE)  # type: ignore[no-any-return]


def module_tensors(graph: ir.Graph) -> dict[str, str]:
    """The kind of each tensor that the module had, by name."""
    listed = re.findall(r"(\w+) target='([^']+)'", graph.metadata_props.get(_SIGNATURE, ""))
    return {name: kind for kind, name in listed}


def folded_from(value: Value) -> list[str]:
    """The values from which the exporter's optimizer computed this one."""
    return re.findall(r"'([^']+)'", value.metadata_props.get(_FOLDED_FROM, ""))
