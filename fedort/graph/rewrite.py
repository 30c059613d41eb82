"""A pass, written as a function of one node."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fedort.graph.builder import Value
from fedort.graph.nodes import building, describe
from fedort.graph.structure import prune, replace

# Returns the values that replace the node's outputs, the node itself if it was changed in place, or None.
Change = Callable[[ir.Node], Value | Sequence[Value] | ir.Node | None]


@dataclass(frozen=True)
class Rewrite:
    """A pass that offers each node of certain types to a function, which may replace it."""

    summary: str  # for `fedort inspect`
    op_types: Container[str]
    change: Change
    nested: bool  # whether it works inside subgraphs, where values have no trace

    def __call__(self, graph: ir.Graph, only: Container[ir.Node] | None = None) -> int:
        """Apply it to the graph, and return how many nodes were changed."""
        count, size = 0, len(graph)
        for node in list(graph.all_nodes() if self.nested else graph):
            if node.op_type in self.op_types and not node.domain and (only is None or node in only):
                count += self._apply(node)
        if count or len(graph) != size:  # a change that gave up may have left nodes behind
            prune(graph)
        return count

    def _apply(self, node: ir.Node) -> bool:
        assert isinstance(node.graph, ir.Graph)
        with building(node.graph, describe(node)):
            result = self.change(node)
        if result is not None and not isinstance(result, ir.Node):
            for old, new in zip(
                node.outputs, [result] if isinstance(result, ir.Value) else result, strict=False
            ):
                replace(old, new)
        return result is not None


def rewrite(summary: str, *op_types: str, nested: bool = False) -> Callable[[Change], Rewrite]:
    return lambda change: Rewrite(summary, op_types, change, nested)
