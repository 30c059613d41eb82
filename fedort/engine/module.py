"""What the two engines share: a bundle loaded on a device, with the program that trains it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.randomness import derive
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.compute import Compute
from fedort.engine.faults import run_error, trying_to
from fedort.engine.frozen_front import FrozenFront, cut_front
from fedort.engine.gpu.resident import ResidentData
from fedort.engine.linking import Linked, link
from fedort.engine.parts import PartGraphs
from fedort.engine.pieces import pieces
from fedort.engine.runtime import has_training
from fedort.engine.tensors import Bank, Tensor
from fedort.rounds.program import SCALAR, STEP_SIZE, Method, Program, Variable
from fedort.store.bundle import RANDOM_KEY, Bundle

Batches = Callable[[], Iterable[tuple[Dataset, int]]]  # all of a client's data, each batch with its key
Bound = TypeVar("Bound")
Runner = Callable[[Mapping[str, Array]], float]  # runs one stage on a batch's arrays, and gives any loss


class _Stage(NamedTuple):
    run: Runner
    over_data: bool
    piece_size: int
    front: FrozenFront | None


class Learner(Protocol):
    """A model that runs an algorithm: as graphs in an engine, or eagerly."""

    bundle: Bundle
    engine: str
    is_random: bool

    def set_weights(self, weights: Weights) -> None: ...

    def get_weights(self) -> Weights: ...

    def reset(self, values: Iterable[tuple[Variable, Array]] = ()) -> None:
        """Give some variables these flat values, and all the others zeros."""

    def read(self, variable: Variable) -> Array:
        """A variable's values, flat. Later steps leave the array as it is."""

    def set_scalars(self, **values: float) -> None: ...

    def hold(self, data: Dataset) -> Dataset:
        """The data to take batches from, which on a GPU may then stay there."""

    def run(self, method: Method, batches: Batches) -> None:
        """Run `begin` or `finish`."""

    def step(self, batch: Dataset, key: int) -> float:
        """Train on one batch, and return its loss. `key` decides the step's dropout and noise."""


class TrainingModule(ABC):
    """A model loaded for training, as a `Learner`. Call `set_weights` first.

    Weights and variables stay on the device from step to step, and a step is one run of one graph.
    """

    engine: str

    def __init__(self, bundle: Bundle, program: Program, compute: Compute) -> None:
        self.bundle, self.manifest, self.program = bundle, bundle.manifest, program
        self._compute, self._shape = compute, (bundle.manifest.size,)
        self._optimize = all(part.optimize for part in program.parts.values())
        self._shapes = {name: shape for v in program.variables for name, shape in v.tensors.items()}
        self._scalars: dict[str, float] = {}  # the values of those that are read
        self._unset: set[str] = set()  # the tensors that some stage reads before any has written them
        self.is_random = False
        self._banks = {
            variable.identity: Bank(variable.tensors, compute.gpu) for variable in program.variables
        }
        self._tensors = {name: t for bank in self._banks.values() for name, t in bank.tensors.items()}
        self._resident = ResidentData(gpu, bundle.signature) if (gpu := compute.gpu) else None
        self._bindings: list[Callable[[], None]] = []  # each forgets what was bound to the tensors

        conv_grad = self.engine == "training" or bool(compute.gpu and has_training())  # on a GPU, cuDNN's
        parts = PartGraphs(bundle, program.parts, self.engine, compute.forms, conv_grad)
        self._stages: dict[Method, list[_Stage]] = {"begin": [], "step": [], "finish": []}
        written: set[str] = set()
        for stage in program.stages:
            is_main = stage.method == "step" and not self._stages["step"]
            linked = link(stage.graph, parts.find, self.manifest, with_parameters=is_main)
            front = cut_front(linked.model, bundle, compute, spared=[*linked.results.values()])
            self._note_inputs({value.name for value in linked.model.graph.input}, written)
            written.update(linked.results)
            self._stages[stage.method].append(
                _Stage(self._load(linked, is_main), stage.over_data, stage.piece_size, front)
            )
        self._unset |= self._shapes.keys() - written
        self._needing_values = [v for v in program.variables if not self._unset.isdisjoint(v.tensors)]
        self._read_only = {v.identity for v in program.variables if written.isdisjoint(v.tensors)}
        self._shared: dict[tuple[str, str], Array] = {}  # the flat values that those were given

    def set_weights(self, weights: Weights) -> None:
        if weights.shape != self._shape:
            self.manifest.check_vector(weights)
        with trying_to("take the weights"):
            self._settle()
            self._copy_in(np.ascontiguousarray(weights, np.float32))

    def get_weights(self) -> Weights:
        with trying_to("give the weights"):
            self._settle()
            return self._copy_out()

    def tensor(self, name: str) -> Tensor:
        """A parameter's or a variable's tensor, which is valid until the next step."""
        self._settle()
        return self._tensors[name]

    def reset(self, values: Iterable[tuple[Variable, Array]] = ()) -> None:
        given, self._shared = {variable.identity: flat for variable, flat in values}, {}
        with trying_to("set up the algorithm"):
            self._settle()
            for variable in self._needing_values:
                identity = variable.identity
                if identity not in self._read_only or self._compute.gpu:
                    self._banks[identity].write(given.get(identity, 0.0))
                    continue
                flat = given[identity] if identity in given else np.zeros(variable.size, np.float32)
                self._shared[identity] = flat
                if not self._banks[identity].shares(flat):  # on the CPU, it needs no copy
                    self._banks[identity] = bank = Bank(variable.tensors, None, flat)
                    self._tensors |= bank.tensors
                    for forget in self._bindings:
                        forget()

    def read(self, variable: Variable) -> Array:
        self._settle()
        identity = variable.identity
        return self._shared[identity] if identity in self._shared else self._banks[identity].read()

    def write(self, variable: Variable, flat: Array) -> None:
        """Give one variable new values, between two steps."""
        self._settle()
        self._banks[variable.identity].write(flat)

    def set_scalars(self, **values: float) -> None:
        if "lr" in values:
            values[STEP_SIZE] = -values["lr"]
        for name, value in values.items():
            if self._scalars.get(name, value) != value:
                self._scalars[name] = value
                with np.errstate(over="ignore"):  # an infinite step is reported as divergence
                    tensors.write(self._tensors[SCALAR + name], np.array(value, np.float32))

    def hold(self, data: Dataset) -> Dataset:
        needs_values = data.schema.augment or any(stage.front for stage in self._stages["step"])
        if not self._resident or needs_values:
            return data
        with trying_to("take the data"):
            return self._resident(data)

    def run(self, method: Method, batches: Batches) -> None:
        for stage in self._stages[method]:
            if stage.over_data:
                for batch, key in batches():
                    self._on_batch(stage, batch, key)
            else:
                with trying_to(f"run the algorithm's {method}"):
                    stage.run({})

    def step(self, batch: Dataset, key: int) -> float:
        loss = self.backward(batch, key)
        for stage in self._stages["step"][1:]:
            self._in_step(stage, batch, key)
        return loss

    def backward(self, batch: Dataset, key: int) -> float:
        """Run a step's first stage. A Trainer's program has a second, which `update` runs."""
        if self.bundle.index.smallest_batch > 1:
            self.bundle.check_batch(len(batch), f"{batch.source}: the batch size")
        return self._in_step(self._stages["step"][0], batch, key)

    @trying_to("update the weights")
    def update(self) -> None:
        self._stages["step"][1].run({})

    @abstractmethod
    def _load(self, linked: Linked, is_main: bool) -> Runner:
        """Load one stage. The main one is the step's."""

    @abstractmethod
    def _copy_in(self, weights: Weights) -> None: ...

    @abstractmethod
    def _copy_out(self) -> Weights: ...

    def _settle(self) -> None:  # noqa: B027
        """Bring any values that the engine holds elsewhere back into their tensors."""

    def _until_moved(self, bind: Callable[..., Bound]) -> Callable[..., Bound]:
        """Remembers what the function has bound to the tensors, until some of them are replaced."""
        remembered = lru_cache(maxsize=4)(bind)
        self._bindings.append(remembered.cache_clear)
        return remembered

    def _note_inputs(self, names: set[str], written: set[str]) -> None:
        self._unset |= (names & self._shapes.keys()) - written
        self.is_random |= RANDOM_KEY in names
        for name in names - self._tensors.keys():
            if name.startswith(SCALAR):
                # On the host, since arithmetic on scalars and sizes stays there even with a GPU.
                self._tensors[name] = tensors.empty((), None)
                self._scalars[name.removeprefix(SCALAR)] = 0.0

    def _in_step(self, stage: _Stage, batch: Dataset, key: int) -> float:
        if not stage.piece_size:
            return self._on_batch(stage, batch, key)
        loss = 0.0
        for at, (piece, share) in enumerate(pieces(batch, stage.piece_size, self.bundle)):
            self.set_scalars(share=share, carry=min(at, 1))
            loss += share * self._on_batch(stage, piece, derive(key, "piece", at))
        return loss

    def _on_batch(self, stage: _Stage, batch: Dataset, key: int) -> float:
        try:
            arrays = (
                stage.front(batch.arrays, remember=not batch.schema.augment) if stage.front else batch.arrays
            )
            return stage.run({**arrays, RANDOM_KEY: random_key(key)} if self.is_random else arrays)
        except Exception as error:  # ORT's errors share no narrower base
            raise run_error(batch.source, error) from None


def random_key(key: int) -> Array:
    """A 64-bit key in the form that the graphs take."""
    return np.array([key % 2**32, key >> 32], np.uint32).view(np.int32)
