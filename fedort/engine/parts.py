"""The graphs that a program's Calls stand for, each in the form that suits an engine and a device."""

from collections.abc import Collection, Mapping, Sequence

import onnx

from fedort.engine.in_place import as_function, use_conv_grad
from fedort.rounds.program import MODEL, Part
from fedort.store.bundle import PORTABLE_GRAPH, Bundle, Form, form_file


class PartGraphs:
    """Reads the bundle's gradient graph, and those that a program brings for its own losses."""

    def __init__(
        self,
        bundle: Bundle,
        parts: Mapping[str, Part],
        engine: str,
        forms: Sequence[Form],
        conv_grad: bool = False,
    ) -> None:
        """`conv_grad` puts in the training wheel's own kernel for a convolution's gradients."""
        self._conv_grad = conv_grad
        self._bundle, self._parts, self._engine, self._forms = bundle, parts, engine, forms
        self._read: dict[tuple[str, Form | None], onnx.ModelProto] = {}

    def find(self, name: str, wanted: Collection[str]) -> tuple[str, onnx.ModelProto]:
        """A label and the graph. A form is passed over if it has fused a wanted value away."""
        for form in self._forms:
            if self._has(name, form):
                model = self._graph(name, form)
                if {y for node in model.graph.node for y in node.output}.issuperset(wanted):
                    return f"fedort/{form}{name[:16]}/", model
        return f"fedort/portable{name[:16]}/", self.portable(name)

    def portable(self, name: str) -> onnx.ModelProto:
        """The graph with all its values."""
        return self._graph(name, None)

    def _has(self, name: str, form: Form) -> bool:
        if name != MODEL:
            return form in self._parts[name].forms
        return form_file(form, self._bundle.gradient_graph(self._engine)) in self._bundle.index.files

    def _graph(self, name: str, form: Form | None) -> onnx.ModelProto:
        if (name, form) not in self._read:
            file = self._bundle.gradient_graph(self._engine) if name == MODEL else PORTABLE_GRAPH
            if name == MODEL:
                path = self._bundle.folder / (form_file(form, file) if form else file)
                model = onnx.load_model(path, load_external_data=False)
            else:
                part = self._parts[name]
                model = onnx.load_from_string(part.forms[form] if form else part.portable)
            if file != PORTABLE_GRAPH:
                as_function(model.graph)
            elif self._conv_grad:
                use_conv_grad(model.graph)
            self._read[name, form] = model
        return self._read[name, form]
