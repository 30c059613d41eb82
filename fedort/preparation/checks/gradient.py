"""The portable graph's gradients must agree with finite differences of its loss, parameter by parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Field
from fedort.data.dataset import Dataset
from fedort.engine import tensors
from fedort.engine.compute import Compute
from fedort.engine.module import random_key
from fedort.engine.portable import PortableModule
from fedort.engine.runtime import cpu_session, gist
from fedort.graph.builder import Value
from fedort.preparation.checks.differences import agrees, noise, typical_size
from fedort.preparation.checks.nodes import first_nan, suspect_step, wrong_linear_step
from fedort.preparation.gradients import Step
from fedort.preparation.refusal import Refusal, no_gradient
from fedort.preparation.samples import Style, sample
from fedort.preparation.tracing.trace import announce, shapes
from fedort.store.bundle import RANDOM_KEY, Bundle

ALL_CORES = Compute(threads=0)

# A short mask can hide a whole row of windowed attention, and then finite differences see no slope, because
# the masking value rounds the scores away. And a model may divide by a count, or take its logarithm.
_STYLES: tuple[Style, ...] = ("ragged", "even", "even", "counts")
_JITTER = 0.02  # moves weights off special points, such as LoRA's zero factor, where gradients vanish


def check_gradients(
    bundle: Bundle, loss_graph: bytes, steps: Sequence[Step], batches: Sequence[Dataset]
) -> bool:
    """Raise unless the gradients are right. Returns whether they are under ORT's optimizer too."""
    if step := wrong_linear_step(steps):
        raise no_gradient(step.node, "its gradient disagrees with finite differences")
    announce("running the portable graph")
    for optimize in (True, False) if bundle.index.optimize else (False,):
        try:
            trial = Bundle(bundle.folder, replace(bundle.index, optimize=optimize))
            if not (suspects := _disagreeing(trial, loss_graph, batches)):
                return optimize
            cause = f"the gradient of {suspects[-1]} disagrees with finite differences"
        except Exception as error:  # ORT's errors share no narrower base
            cause = gist(error)
    step = first_nan(steps) or suspect_step(steps)
    raise no_gradient(step.node, cause) if step else Refusal(f"{cause}; model.freeze can leave it out")


def sample_batches(bundle: Bundle, inputs: Sequence[Value]) -> list[Dataset]:
    """Batches of made-up data, in the shapes that the graph was traced with, the smaller first."""
    random, traced = np.random.default_rng(3), {value.name: value for value in inputs}
    sizes = [math.prod(shape) for shape in shapes(inputs[0])]
    start = sizes.index(min(sizes))

    def draw(field: Field, turn: int) -> Array:
        seen = shapes(traced[field.name])
        batch, *shape = seen[(start + turn) % len(seen)]
        return sample(replace(field, shape=tuple(shape)), (batch, 0), random, _STYLES[turn])

    return [
        Dataset({f.name: draw(f, turn) for f in bundle.signature}, "the self-check")
        for turn in range(len(_STYLES))
    ]


def jittered(bundle: Bundle, random: np.random.Generator) -> Array:
    """The initial weights plus a little noise."""
    weights = bundle.manifest.split(flat := bundle.initial_weights())
    for weight in bundle.manifest.trainable:
        weights[weight.name] += _JITTER * typical_size(weights[weight.name]) * noise(random, weight.shape)
    return flat


@dataclass(frozen=True)
class _Loss:
    session: Any
    feeds: dict[str, Array]

    def of(self, changed: dict[str, Array]) -> float:
        return float(self.session.run(None, self.feeds | changed)[0])

    @cached_property
    def base(self) -> float:
        return self.of({})

    def varying(self, name: str, weight: Array) -> float:
        return self.of({name: weight}) - self.base


def _disagreeing(bundle: Bundle, loss_graph: bytes, batches: Sequence[Dataset]) -> list[str]:
    """The weights whose gradients disagree with finite differences on every batch.

    A weight that fails on one batch, perhaps at a kink, is tried again on the next.
    """
    module = PortableModule(bundle, plain.gradients(bundle.manifest), ALL_CORES)
    gradients = plain.gradient_tensors(module.program, bundle.manifest)
    session = cpu_session(loss_graph, threads=0, optimize=bundle.index.optimize)
    suspects = [weight.name for weight in bundle.manifest.trainable]
    for attempt, batch in enumerate(batches):
        random = np.random.default_rng(attempt)
        weights = bundle.manifest.split(flat := jittered(bundle, random))
        module.set_weights(flat)
        value = module.backward(batch, key=attempt)
        key = {RANDOM_KEY: random_key(attempt)} if module.is_random else {}
        loss = _Loss(session, {**batch.arrays, **weights, **key})
        # How far the loss moves when the weights change in their last bits alone.
        nudges = (
            {n: np.asarray(w * (1 + 2e-7 * noise(random, w.shape))) for n, w in weights.items()}
            for _ in range(3)
        )
        rounding = max(1e-7 * abs(value), *(abs(loss.of(nudge) - loss.base) for nudge in nudges))
        suspects = [
            name
            for name in suspects
            if not agrees(
                partial(loss.varying, name),
                weights[name],
                tensors.read(module.tensor(gradients[name])),
                value,
                rounding,
                attempt,
            )
        ]
        if not suspects:
            break
    if suspects and not np.isfinite(value):
        raise InputError(f"the loss is {value} on sample data")
    return suspects
