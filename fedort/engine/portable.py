"""The portable engine: a program in standard operators, which any `InferenceSession` can run."""

from collections.abc import Mapping

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.engine import tensors
from fedort.engine.binding import BoundGraph
from fedort.engine.compute import Compute
from fedort.engine.graph_files import graph_session
from fedort.engine.linking import Linked, add_outputs
from fedort.engine.module import Runner, TrainingModule
from fedort.engine.tensors import Tensor
from fedort.rounds.program import Program
from fedort.store.bundle import LOSS, Bundle


class PortableModule(TrainingModule):
    """Keeps the parameters as tensors that are bound to an `InferenceSession`.

    Standard ONNX cannot make a write wait for the last read of a tensor. So each one that a graph reads and
    changes has a spare, which takes the next value, and the two then trade places.
    """

    engine = "portable"

    def __init__(self, bundle: Bundle, program: Program, compute: Compute) -> None:
        self._spares: dict[str, Tensor] = {}
        self._loss = tensors.zeros((), None)
        super().__init__(bundle, program, compute)
        self._tensors |= {p.name: tensors.zeros(p.shape, compute.gpu) for p in self.manifest.parameters}

    def _load(self, linked: Linked, is_main: bool) -> Runner:
        outputs = add_outputs(linked)
        graph = BoundGraph(graph_session(linked.model, self.bundle, self._compute, self._optimize))
        shapes = self._shapes | {p.name: p.shape for p in self.manifest.parameters}
        traded = linked.results.keys() & graph.input_names
        self._spares |= {n: tensors.zeros(shapes[n], self._compute.gpu) for n in traded - self._spares.keys()}
        loss = {LOSS: self._loss} if is_main else {}

        def run(batch: Mapping[str, Array]) -> float:
            now, spares = self._tensors, self._spares
            targets = {output: (spares if name in traded else now)[name] for output, name in outputs.items()}
            graph.run(now, targets | loss, batch)
            for name in traded:
                now[name], spares[name] = spares[name], now[name]
            return float(self._loss.numpy())

        return run

    def _copy_in(self, weights: Weights) -> None:
        for name, values in self.manifest.split(weights).items():
            tensors.write(self._tensors[name], values)

    def _copy_out(self) -> Weights:
        return np.concatenate([self._tensors[p.name].numpy().ravel() for p in self.manifest.parameters])
