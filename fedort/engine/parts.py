"""The graphs that a program's Calls stand for, each in the form that suits an engine and a device."""

from collections.abc import Collection, Mapping

import onnx

from fedort.engine.in_place import as_function, use_conv_grad
from fedort.rounds.program import MODEL, Part
from fedort.store.bundle import PORTABLE_GRAPH, Bundle


class PartGraphs:
    """Reads the bundle's gradient graph, and those that a program brings for its own losses."""

    def __init__(self, bundle: Bundle, parts: Mapping[str, Part], engine: str, on_cpu: bool) -> None:
        self._bundle, self._parts, self._engine, self._on_cpu = bundle, parts, engine, on_cpu
        self._read: dict[tuple[str, bool], onnx.ModelProto] = {}

    def find(self, name: str, wanted: Collection[str]) -> tuple[str, onnx.ModelProto]:
        """A label and the graph. The form for the CPU is passed over if it has fused a wanted value away."""
        graph = self._graph(name, self._on_cpu).graph
        on_cpu = self._on_cpu and {y for node in graph.node for y in node.output}.issuperset(wanted)
        return f"fedort/{'cpu' if on_cpu else 'portable'}{name[:16]}/", self._graph(name, on_cpu)

    def portable(self, name: str) -> onnx.ModelProto:
        """The graph with all its values."""
        return self._graph(name, False)

    def _graph(self, name: str, on_cpu: bool) -> onnx.ModelProto:
        if (name, on_cpu) not in self._read:
            file = self._bundle.gradient_graph(self._engine) if name == MODEL else PORTABLE_GRAPH
            if name == MODEL:
                model = onnx.load_model(self._bundle.graph_path(file, on_cpu), load_external_data=False)
            else:
                model = onnx.load_from_string(
                    (on_cpu and self._parts[name].cpu) or self._parts[name].portable
                )
            if file != PORTABLE_GRAPH:
                as_function(model.graph)
            elif self._engine == "training":
                use_conv_grad(model.graph)
            self._read[name, on_cpu] = model
        return self._read[name, on_cpu]
