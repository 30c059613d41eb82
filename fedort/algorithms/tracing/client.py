"""The `client` that an algorithm's methods are passed, whether they are traced or run eagerly."""

from collections.abc import Callable
from typing import Any, Protocol

from fedort.algorithms.optimizers import descend
from fedort.algorithms.tracing.errors import TraceError, UnknownAttribute
from fedort.algorithms.tracing.model import Batch, Forward, LossFunction
from fedort.algorithms.tracing.variables import DELTA, OURS, RECEIVED, Store, Variables, as_float
from fedort.algorithms.tracing.vector import Vector
from fedort.config.settings import LocalSettings
from fedort.core.errors import suggestion
from fedort.rounds.program import STEP_SIZE, Method

SCALARS = ("lr", "round", "examples", "steps", "total_steps", "epoch")


class Execution(Protocol):
    """What differs between tracing an algorithm and running it eagerly."""

    method: Method
    variables: Variables
    weights: Vector

    def scalar(self, name: str) -> Any: ...

    def forward(self, weights: Vector, batch: Batch) -> Forward: ...

    def gradient(self, weights: Vector, batch: Batch, loss: LossFunction | None) -> Vector: ...

    def average(self, function: Callable[[Batch], Any]) -> Any: ...


class ClientView:
    """A client in the middle of a round. docs/algorithms.md describes each member."""

    lr: Any
    round: Any
    examples: Any
    steps: Any  # that have been completed in this round
    total_steps: Any
    epoch: Any  # counted from 0
    scratch: Store
    kept: Store
    server: Store
    personal: tuple[str, ...]  # the names of the trained weights that never leave the client
    _execution: Execution
    _local: LocalSettings

    def __init__(self, execution: Execution, local: LocalSettings) -> None:
        variables = execution.variables
        stores = {role: Store(variables, role) for role in ("scratch", "kept", "server")}
        vars(self).update(stores, _execution=execution, _local=local, personal=variables.layouts.personal)

    @property
    def weights(self) -> Vector:
        """The trained weights as they are now. They can be assigned, whole or by name."""
        return self._execution.weights

    @weights.setter
    def weights(self, value: Any) -> None:
        vector = self._vector(value)
        self._execution.weights = Vector(vector.shapes, {n: as_float(x) for n, x in vector.leaves.items()})

    @property
    def received(self) -> Vector:
        """The weights that the round began with."""
        return Vector(self.weights.shapes, self._execution.variables.read(RECEIVED).leaves, "client.received")

    @property
    def delta(self) -> Vector:
        """What is sent as Δ: `weights` − `received`, unless `finish` assigns something else."""
        assigned: Vector | None = self._execution.variables.values.get(DELTA)
        change = self.weights - self.received if assigned is None else assigned
        return Vector(change.shapes, change.leaves, "one tensor of client.delta")

    @delta.setter
    def delta(self, value: Any) -> None:
        if self._execution.method != "finish":
            raise TraceError(
                "client.delta can be assigned only in finish; before that, assign client.weights"
            )
        self._execution.variables.write(DELTA, self._vector(value))

    def gradient(self, weights: Any, batch: Batch, loss: LossFunction | None = None) -> Vector:
        """The gradient at these weights, of the model's loss or of `loss(model)`."""
        return self._execution.gradient(self._vector(weights), _as_batch(batch), loss)

    def model(self, weights: Any, batch: Batch) -> Forward:
        """The model with these weights, run on the batch. No gradient passes through it."""
        return self._execution.forward(self._vector(weights), _as_batch(batch))

    def descend(self, gradient: Any, where: Any = None) -> None:
        """Take one step of the optimizer. Where `where` is zero, neither weights nor momentum change."""
        state = Store(self._execution.variables, "scratch", f"{OURS}optimizer/")
        step_size, mask = self._execution.scalar(STEP_SIZE), None if where is None else self._vector(where)
        self.weights = descend(self._local, self.weights, self._vector(gradient), step_size, state, mask)

    def average(self, function: Callable[[Batch], Any]) -> Any:
        """The mean of `function(batch)` over all the client's training data, weighted by batch size."""
        if self._execution.method == "step":
            raise TraceError("client.average reads all the data, so call it in begin or finish")
        return self._execution.average(function)

    def send(self, name: str, value: Any, *, accumulate: bool = False) -> None:
        """Send a value to the server rule, which gets the cohort's mean as `aggregate.sent[name]`.

        With `accumulate`, it is also added to `kept[name]`, as it is after clipping and compression.
        """
        variables = self._execution.variables
        Store(variables, "sent")[name] = value
        if accumulate:
            variables.layouts.accumulated.add(name)
            variables.layouts.widen(("kept", name), variables.layouts.of(("sent", name)))

    def __getattr__(self, name: str) -> Any:
        if name in SCALARS:
            return self._execution.scalar(name)
        known = [own for own in (*vars(ClientView), *ClientView.__annotations__) if own[0] != "_"]
        raise UnknownAttribute(f"the client has no {name}; {suggestion(name, known)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("weights", "delta"):
            raise TraceError(f"client.{name} cannot be assigned; keep a value in client.scratch[{name!r}]")
        super().__setattr__(name, value)

    def _vector(self, value: Any) -> Vector:
        return Vector.of(self._execution.weights.shapes, value)


def _as_batch(batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise TraceError(
            f"a batch is needed after the weights, and not {type(batch).__name__}. Outside step, write "
            "client.average(lambda batch: ...)"
        )
    return batch
