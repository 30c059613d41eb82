"""The portable engine: a program in standard operators, which any `InferenceSession` can run."""

from collections.abc import Callable, Mapping
from functools import cache

from fedort.core.arrays import Array, Weights
from fedort.engine import tensors
from fedort.engine.binding import BoundGraph
from fedort.engine.compute import Compute
from fedort.engine.graph_files import graph_session
from fedort.engine.linking import Linked, add_outputs
from fedort.engine.module import Runner, TrainingModule
from fedort.engine.tensors import Bank, Tensor
from fedort.graph.builder import building_into, op
from fedort.graph.proto import ProtoGraph, empty_model
from fedort.rounds.program import Program
from fedort.store.bundle import LOSS, NEXT_VALUE, Bundle


class PortableModule(TrainingModule):
    """Keeps the parameters as tensors that are bound to an `InferenceSession`.

    Standard ONNX cannot make a write wait for the last read of a tensor. So each one that a graph reads and
    changes has a spare. One run goes from the tensors to their spares, and the next comes back. If anything
    else needs the values in between, they are copied back.
    """

    engine = "portable"

    def __init__(self, bundle: Bundle, program: Program, compute: Compute) -> None:
        self._spares: dict[str, Tensor] = {}
        self._loss = tensors.empty((), None)
        self._copy_back: Callable[[], BoundGraph] | None = None  # while values are in their spares
        super().__init__(bundle, program, compute)
        self._parameters = Bank({p.name: p.shape for p in self.manifest.parameters}, compute.gpu)
        self._tensors |= self._parameters.tensors

    def _load(self, linked: Linked, is_main: bool) -> Runner:
        outputs = add_outputs(linked)
        session = graph_session(linked.model, self.bundle, self._compute, self._optimize)
        shapes = self._shapes | {p.name: p.shape for p in self.manifest.parameters}
        traded = sorted(linked.results.keys() & {value.name for value in session.get_inputs()})
        self._spares |= {
            n: tensors.empty(shapes[n], self._compute.gpu) for n in traded if n not in self._spares
        }
        spares, loss = {name: self._spares[name] for name in traded}, {LOSS: self._loss} if is_main else {}

        def bind(from_spares: bool) -> BoundGraph:
            sources, targets = (self._tensors | spares, self._tensors)[:: 1 if from_spares else -1]
            return BoundGraph(session, sources, {y: targets[name] for y, name in outputs.items()} | loss)

        bound, copy_back = self._until_moved(bind), cache(lambda: self._copier(spares))

        def run(batch: Mapping[str, Array]) -> float:
            if not (is_returning := self._copy_back is copy_back):
                self._settle()
            bound(is_returning).run(batch)
            self._copy_back = copy_back if traded and not is_returning else None
            return float(self._loss.numpy())

        return run

    def _copier(self, spares: Mapping[str, Tensor]) -> BoundGraph:
        """A graph that copies these spares to their tensors, on the device."""
        with building_into(target := ProtoGraph((model := empty_model()).graph, "fedort/copy/")):
            for name in spares:
                target.name_output(op.Identity(target.add_input(None, name)), NEXT_VALUE + name)
        session = graph_session(model, self.bundle, self._compute, optimize=False)
        return BoundGraph(session, spares, {NEXT_VALUE + name: self._tensors[name] for name in spares})

    def _settle(self) -> None:
        if self._copy_back:
            self._copy_back().run({})
            self._copy_back = None

    def _copy_in(self, weights: Weights) -> None:
        self._parameters.write(weights)

    def _copy_out(self) -> Weights:
        return self._parameters.read()
