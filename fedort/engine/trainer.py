"""Training on one device, step by step or an epoch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedort.algorithms import plain
from fedort.config import validation
from fedort.config.settings import LocalSettings, Schema
from fedort.core.arguments import checked
from fedort.core.arrays import Array, Weights
from fedort.core.errors import DivergedError, InputError, shape_text, suggestion
from fedort.core.manifest import Manifest, Parameter
from fedort.core.randomness import derive
from fedort.data.loading import Loader
from fedort.data.sources import Source
from fedort.engine import tensors
from fedort.engine.compute import Compute
from fedort.engine.divergence import explained
from fedort.engine.evaluator import Evaluator
from fedort.engine.loading import load_module
from fedort.engine.loop import Progress, fit
from fedort.engine.predictor import Predictor
from fedort.rounds.personal import ParameterSplit
from fedort.store.export import export, trained_model
from fedort.store.modules import Module, load_into
from fedort.store.run import RoundChoice, Run
from fedort.store.start import open_start


class Tensors(Mapping[str, Array]):
    """Tensors by name. Reading gives a copy, and assigning changes the model's own."""

    def __init__(self, parameters: Iterable[Parameter], find: Callable[[str], tensors.Tensor]) -> None:
        self._shapes = {parameter.name: parameter.shape for parameter in parameters}
        self._find = find

    def __getitem__(self, name: str) -> Array:
        return tensors.read(self._live(name))

    def __setitem__(self, name: str, value: Any) -> None:
        target, array = self._live(name), np.asarray(value)
        if array.ndim and array.shape != self._shapes[name]:
            raise InputError(
                f"{name} has shape {shape_text(self._shapes[name])}, not {shape_text(array.shape)}"
            )
        tensors.write(target, np.broadcast_to(array, self._shapes[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def _live(self, name: str) -> tensors.Tensor:
        if name not in self._shapes:
            raise KeyError(f"no tensor is named {name}; {suggestion(name, self._shapes)}")
        return self._find(name)


@checked
class Trainer:
    """Trains a prepared bundle from its initial weights, or a run's model from the end of a `round`.

    A run brings its schema, and with `client` that client's personal parameters. It is only read.

    Data is whatever a Client takes. The optimizer's arguments are those of an experiment's [local] table, and
    `schema` has the keys of its [data] table, which the first data completes. A `fused` trainer is faster,
    and shows no gradients. `engine` and `device` are as for a Client.
    """

    def __init__(
        self,
        bundle: Run | str | os.PathLike[str],
        *,
        round: RoundChoice = None,
        client: str | None = None,
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        lr: float = 0.01,
        momentum: float = 0.0,
        weight_decay: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        nesterov: bool = False,
        clip_norm: float | None = None,
        groups: Iterable[Mapping[str, Any]] = (),
        seed: int | str | None = 0,
        engine: str = "auto",
        device: str = "cpu",
        threads: int = 1,
        fused: bool = False,
        schema: Mapping[str, Any] | None = None,
    ) -> None:
        table: dict[str, Any] = {
            "optimizer": optimizer,
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
        }
        table |= {"betas": betas, "eps": eps, "nesterov": bool(nesterov), "clip_norm": clip_norm}
        self._local = validation.convert(table | {"groups": [*groups]}, LocalSettings).relative()
        self._compute = Compute(engine, device, threads).resolved()
        self._bundle, weights, known = open_start(bundle, round, client, schema or {})
        program = (plain.fused if fused else plain.unfused)(
            self._local, ParameterSplit(self._bundle.manifest)
        )
        self._module = load_module(self._bundle, program, self._compute)
        self._module.set_weights(weights)
        self._seed, self._calls, self._fused = seed, 0, fused
        self.lr = self._local.lr
        self._loader = Loader(known, self._bundle.signature)
        self._predicting: tuple[Weights, Schema, Predictor] | None = None

    @property
    def lr(self) -> float:
        """The learning rate, which may be changed between any two steps."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = validation.convert({"lr": value}, LocalSettings).lr
        self._module.set_scalars(lr=self._lr)

    @property
    def manifest(self) -> Manifest:
        """The name, shape, offset and role of each parameter in the flat vector."""
        return self._bundle.manifest

    @property
    def weights(self) -> Tensors:
        return Tensors(self.manifest.parameters, self._module.tensor)

    @property
    def gradients(self) -> Tensors:
        """The loss's own gradients from the last batch, before weight decay and momentum."""
        self._require_unfused()
        names = plain.gradient_tensors(self._module.program, self.manifest)
        return Tensors(self.manifest.trainable, lambda name: self._module.tensor(names[name]))

    def get_vector(self) -> Weights:
        """A copy of all parameters, flat."""
        return self._module.get_weights()

    def set_vector(self, vector: Array, manifest: Manifest | None = None) -> None:
        """Load all parameters. Pass the sender's manifest to have it checked against this model's."""
        if manifest is not None:
            self.manifest.check_same(manifest)
        self._module.set_weights(np.asarray(vector))

    def reset_optimizer(self) -> None:
        """Forget momentum and moments, as a client does at the start of each round."""
        self._module.reset()

    def backward(self, batch: Source) -> float:
        """Compute the gradients of one batch, and return its loss. `update` applies them."""
        self._require_unfused()
        return self._module.backward(self._loader.load(batch).take(slice(None)), self._next_seed())

    def update(self) -> None:
        """Take one optimizer step with the current gradients."""
        self._require_unfused()
        self._module.update()

    def step(self, batch: Source) -> float:
        """Train on one batch, and return its loss."""
        return self._module.step(self._loader.load(batch).take(slice(None)), self._next_seed())

    def fit(
        self,
        data: Source,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 32,
        on_step: Callable[[Progress], bool | None] | None = None,
    ) -> Progress:
        """Train on shuffled batches, by default for one epoch. `on_step` stops it by returning True."""
        plan = {"epochs": epochs, "steps": steps, "batch_size": batch_size, "lr": self.lr}
        local = validation.convert(validation.plain(self._local) | plan, LocalSettings)
        examples, seed, start = self._loader.load(data), self._next_seed(), self.get_vector()

        def restart() -> None:
            self._module.set_weights(start)
            self._module.reset()

        try:
            return fit(self._module, examples, local, seed, on_step)
        except DivergedError as error:
            raise explained(error, self._module, restart, examples, local, seed, self._calls == 1) from None

    def evaluate(self, data: Source) -> dict[str, float]:
        """The `loss` and, for a classifier, the `accuracy`, in inference mode."""
        examples = self._loader.load(data, "test")
        return self._evaluator.score(self.get_vector(), examples).as_metrics()

    def predict(self, *inputs: Any, **named: Any) -> Any:
        """The outputs with the current weights, in inference mode. It takes what a Predictor takes."""
        weights, schema, last = self.get_vector(), self._loader.schema, self._predicting
        if last is None or last[1] != schema or not np.array_equal(last[0], weights):
            model, compute = trained_model(self._bundle, weights, schema).whole(), self._compute
            predictor = Predictor(model, provider=compute.device, threads=compute.threads)
            self._predicting = last = weights, schema, predictor
        return last[2](*inputs, **named)

    def load_into(self, module: Module) -> None:
        """Put the current weights into a PyTorch module's parameters and buffers."""
        load_into(module, self._bundle, self.get_vector())

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the user's own graph with the current weights."""
        return export(self._bundle, self.get_vector(), Path(path), self._loader.schema)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._bundle, self._compute)

    def _next_seed(self) -> int:
        self._calls += 1
        return derive(self._seed, "trainer", self._calls)

    def _require_unfused(self) -> None:
        if self._fused:
            raise InputError("a fused Trainer never stores gradients; make it with fused=False")
