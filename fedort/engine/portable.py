"""The portable engine: a step in standard operators, which any `InferenceSession` can run."""

from collections.abc import Mapping

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.engine import step_graphs, tensors
from fedort.engine.binding import BoundGraph
from fedort.engine.compute import Compute
from fedort.engine.graph_files import graph_session, read_graph
from fedort.engine.module import TrainingModule
from fedort.engine.rules import Rule
from fedort.engine.tensors import Tensor
from fedort.store.bundle import GRADIENT, LOSS, NEXT_VALUE, PORTABLE_GRAPH, RANDOM_KEY, Bundle


class PortableModule(TrainingModule):
    """Keeps the parameters as tensors that are bound to an `InferenceSession`.

    Standard ONNX cannot make a write wait for the last read of a parameter. So each one that the graph
    changes has a spare, which takes the next value, and the two then trade places.
    """

    engine = "portable"

    def __init__(self, bundle: Bundle, rule: Rule, compute: Compute, *, fused: bool) -> None:
        manifest, model = bundle.manifest, read_graph(bundle, PORTABLE_GRAPH, compute)
        fragment = step_graphs.fuse_portable(model.graph, manifest, rule) if fused else None
        super().__init__(bundle, rule, compute, fragment)
        self._graph = BoundGraph(graph_session(model, bundle, compute))
        self.is_random = RANDOM_KEY in self._graph.input_names

        shapes = {p.name: p.shape for p in manifest.parameters}
        gradients = {} if fused else {GRADIENT + p.name: p.shape for p in manifest.trainable}
        self._tensors |= {name: tensors.zeros(s, compute.gpu) for name, s in (shapes | gradients).items()}
        self._tensors[LOSS] = tensors.zeros((), None)
        # For each output, the tensor that it becomes.
        self._results = {name: name for name in (LOSS, *gradients)} | (fragment.results if fragment else {})
        self._results |= {NEXT_VALUE + p.name: p.name for p in manifest.parameters if p.role == "statistic"}
        changed = shapes.keys() & self._results.values()
        self._spares = {name: tensors.zeros(shapes[name], compute.gpu) for name in changed}

    def parameter(self, name: str) -> Tensor:
        return self._tensors[name]

    def gradient(self, name: str) -> Tensor:
        return self._tensors[GRADIENT + name]

    def _copy_in(self, weights: Weights) -> None:
        for name, values in self.manifest.split(weights).items():
            tensors.write(self._tensors[name], values)

    def _copy_out(self) -> Weights:
        return np.concatenate([self._tensors[p.name].numpy().ravel() for p in self.manifest.parameters])

    def _run(self, batch: Mapping[str, Array]) -> float:
        now, then = self._tensors, self._tensors | self._spares
        self._graph.run(now, {output: then[name] for output, name in self._results.items()}, batch)
        self._tensors, self._spares = then, {name: now[name] for name in self._spares}
        return float(then[LOSS].numpy())
