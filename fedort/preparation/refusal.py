"""The error for a model that cannot be trained."""

import onnx_ir as ir

from fedort.core.errors import InputError
from fedort.graph.nodes import describe

# Ways out that take only a key, for those who cannot export again. The first spares a node from running,
# and the second from having a gradient.
READ_BEFORE = "let the loss's output name a tensor before it"
FREEZE_BEFORE = "freeze every weight that comes before it with model.freeze"


class Refusal(InputError):
    """The model cannot be trained. The message says why and what to do, but not in which file."""


def refuse(node: ir.Node, cause: str) -> Refusal:
    return Refusal(f"{describe(node)}: {cause}")


def no_gradient(node: ir.Node, cause: str, export: str = "without it") -> Refusal:
    """The refusal of a node that runs, but that training cannot pass through."""
    return refuse(node, f"{cause}. Export the model {export}, {READ_BEFORE}, or {FREEZE_BEFORE}")
