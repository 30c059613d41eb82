"""What the two engines share: a bundle loaded on a device, with a local rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.manifest import Manifest
from fedort.data.dataset import Dataset
from fedort.engine import step_graphs, tensors
from fedort.engine.binding import BoundGraph
from fedort.engine.compute import Compute
from fedort.engine.faults import run_error, trying_to
from fedort.engine.fragment import Fragment
from fedort.engine.rules import Rule
from fedort.engine.runtime import open_session, session_options
from fedort.engine.tensors import Tensor
from fedort.store.bundle import GRADIENT, RANDOM_KEY, Bundle


class TrainingModule(ABC):
    """A model loaded for training, with its optimizer.

    Call `set_weights` first. Weights and the rule's state then stay on the device from step to step.

    Fused, a step is one run of one graph. Unfused, it is `backward` and then `update`, and the loss's own
    gradients can be read and changed between the two.
    """

    engine: str
    is_random: bool

    def __init__(self, bundle: Bundle, rule: Rule, compute: Compute, fused: Fragment | None) -> None:
        """`fused` is the rule's part of the engine's graph, if it has one."""
        self.rule = rule
        self.lr = 0.0
        self.bundle = bundle
        self.manifest = manifest = bundle.manifest
        self._smallest_batch = bundle.index.smallest_batch
        self._shape = (manifest.size,)
        self._rule_graph = None
        if fused is None:
            model, fused = step_graphs.separate(manifest, rule)
            options = session_options(compute.threads)
            self._rule_graph = BoundGraph(open_session(model.SerializeToString(), options, compute.gpu))
        self._fragment = fused
        self._tensors = {name: tensors.zeros(shape, compute.gpu) for name, shape in fused.inputs.items()}
        self._scalars: dict[str, float] = {}
        self._steps = 0

    def set_weights(self, weights: Weights) -> None:
        if weights.shape != self._shape:
            self.manifest.check_vector(weights)
        with trying_to("take the weights"):
            self._copy_in(np.ascontiguousarray(weights, np.float32))

    def get_weights(self) -> Weights:
        with trying_to("give the weights"):
            return self._copy_out()

    @abstractmethod
    def parameter(self, name: str) -> Tensor:
        """A parameter's tensor, which is valid until the next step."""

    @abstractmethod
    def gradient(self, name: str) -> Tensor:
        """The tensor of a weight's gradient, from the last `backward`."""

    @trying_to("reset the optimizer")
    def reset_rule(self) -> None:
        """Forget momentum and moments."""
        self._steps = 0
        for name in self._fragment.states:
            tensors.write(self._tensors[name], np.zeros(self._fragment.inputs[name], np.float32))

    @trying_to("set up the local rule")
    def set_references(self, manifest: Manifest, vector: Weights) -> None:
        """Give the rule its reference for each weight."""
        for p in manifest.trainable:
            if name := self._fragment.references.get(p.name):
                tensors.write(self._tensors[name], vector[p.offset : p.offset + p.size])

    def step(self, batch: Dataset, key: int) -> float:
        """Train on one batch, and return its loss. `key` decides the step's dropout and noise."""
        if self._rule_graph is None:
            self._advance()
            return self._loss(batch, key)
        loss = self.backward(batch, key)
        self.update()
        return loss

    def backward(self, batch: Dataset, key: int) -> float:
        assert self._rule_graph is not None
        return self._loss(batch, key)

    @trying_to("update the weights")
    def update(self) -> None:
        assert self._rule_graph is not None
        self._advance()
        inputs = dict(self._tensors)
        for p in self.manifest.trainable:
            inputs |= {p.name: self.parameter(p.name), GRADIENT + p.name: self.gradient(p.name)}
        self._rule_graph.run(inputs, {out: inputs[name] for out, name in self._fragment.results.items()}, {})

    @abstractmethod
    def _copy_in(self, weights: Weights) -> None: ...

    @abstractmethod
    def _copy_out(self) -> Weights: ...

    @abstractmethod
    def _run(self, batch: Mapping[str, Array]) -> float:
        """Run the engine's graph, and return the loss."""

    def _advance(self) -> None:
        self._steps += 1
        scalars = self.rule.scalars(self.lr, self._steps)
        if scalars != self._scalars:
            self._scalars = scalars
            with np.errstate(over="ignore"):  # an infinite step is reported as divergence
                for name in scalars.keys() & self._tensors.keys():
                    tensors.write(self._tensors[name], np.array(scalars[name], np.float32))

    def _loss(self, batch: Dataset, key: int) -> float:
        if self._smallest_batch > 1:
            self.bundle.check_batch(len(batch), f"{batch.source}: the batch size")
        try:
            return self._run(
                {**batch.arrays, RANDOM_KEY: random_key(key)} if self.is_random else batch.arrays
            )
        except Exception as error:  # ORT's errors share no narrower base
            raise run_error(batch.source, error) from None


def random_key(key: int) -> Array:
    """A 64-bit key in the form that the graphs take."""
    return np.array([key % 2**32, key >> 32], np.uint32).view(np.int32)
