"""The portable graph's gradients must agree with finite differences of its loss, for every parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from fedort.algorithms import plain
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.mapping import release
from fedort.core.signature import Field
from fedort.data.dataset import Dataset
from fedort.data.samples import Style, sample
from fedort.engine import tensors
from fedort.engine.compute import Compute
from fedort.engine.graph_files import graph_session
from fedort.engine.module import random_key
from fedort.engine.portable import PortableModule
from fedort.engine.runtime import gist, run_session
from fedort.graph.builder import Value
from fedort.preparation.checks.differences import agrees, all_agree, noise, norm, typical_size
from fedort.preparation.checks.nodes import first_nan, suspect_step, wrong_linear_step
from fedort.preparation.gradients import Step
from fedort.preparation.refusal import Refusal, no_gradient
from fedort.preparation.tracing.trace import announce, shapes
from fedort.store.bundle import LOSS, RANDOM_KEY, Bundle

ALL_CORES = Compute(threads=0)

# A short mask can hide a whole row of windowed attention, and then finite differences see no slope, because
# the masking value rounds the scores away. And a model may divide by a count, or take its logarithm.
_STYLES: tuple[Style, ...] = ("ragged", "even", "even", "counts")
_GROUP = 16  # tensors that are checked in one pass, in a model that has many
_JITTER = 0.02  # moves weights off special points, such as LoRA's zero factor, where gradients vanish


def check_gradients(
    bundle: Bundle, loss_graph: onnx.ModelProto, steps: Sequence[Step], batches: Sequence[Dataset]
) -> PortableModule:
    """Raise unless the gradients are right. Returns the module, optimized by ORT unless that spoils them."""
    if step := wrong_linear_step(steps):
        raise no_gradient(step.node, "its gradient disagrees with finite differences")
    release()  # the model's own file, which has served its purpose
    announce("running the portable graph")
    for optimize in (True, False) if bundle.index.optimize else (False,):
        try:
            trial = Bundle(bundle.folder, replace(bundle.index, optimize=optimize))
            module = PortableModule(trial, plain.gradients(bundle.manifest), ALL_CORES)
            if not (suspects := _disagreeing(module, loss_graph, batches)):
                return module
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


def nudged(weights: Array, share: float, random: np.random.Generator) -> Array:
    return np.asarray(weights * (1 + share * noise(random, weights.shape)))


@dataclass(frozen=True)
class _Loss:
    session: Any
    feeds: dict[str, Array]

    def of(self, changed: dict[str, Array]) -> float:
        return float(run_session(self.session, self.feeds | changed, [LOSS])[0])

    @cached_property
    def base(self) -> float:
        return self.of({})

    def varying(self, name: str, weight: Array) -> float:
        return self.of({name: weight}) - self.base


def _unconfirmed(
    loss: _Loss, points: dict[str, tuple[Array, Array]], value: float, rounding: float
) -> dict[str, tuple[Array, Array]]:
    """The weights, with their gradients, that a check in groups leaves to be checked one by one."""
    names = sorted(
        points, key=lambda name: norm(points[name][1])
    )  # since a group's weakest sets its tolerance
    groups = ({name: points[name] for name in names[at : at + _GROUP]} for at in range(0, len(names), _GROUP))
    return {
        n: p for group in groups if not all_agree(loss.of, group, value, rounding) for n, p in group.items()
    }


def _disagreeing(
    module: PortableModule, loss_graph: onnx.ModelProto, batches: Sequence[Dataset]
) -> list[str]:
    """The weights whose gradients disagree with finite differences on every batch.

    A weight that fails on one batch, perhaps at a kink, is tried again on the next.
    """
    bundle = module.bundle
    gradients = plain.gradient_tensors(module.program, bundle.manifest)
    session = graph_session(loss_graph, bundle, ALL_CORES)
    suspects = [weight.name for weight in bundle.manifest.trainable]
    for attempt, batch in enumerate(batches):
        random = np.random.default_rng(attempt)
        weights = bundle.manifest.split(flat := jittered(bundle, random))
        module.set_weights(flat)
        value = module.backward(batch, key=attempt)
        key = {RANDOM_KEY: random_key(attempt)} if module.is_random else {}
        loss = _Loss(session, {**batch.arrays, **weights, **key})
        # How far the loss moves when the weights change in their last bits alone.
        nudges = (bundle.manifest.split(nudged(flat, 2e-7, random)) for _ in range(3))
        rounding = max(1e-7 * abs(value), *(abs(loss.of(nudge) - loss.base) for nudge in nudges))
        points = {name: (weights[name], tensors.read(module.tensor(gradients[name]))) for name in suspects}
        if len(points) > 2 * _GROUP and np.isfinite(value):
            points = _unconfirmed(loss, points, value, rounding)
        suspects = [
            name
            for name in suspects
            if name in points
            and not agrees(partial(loss.varying, name), *points[name], value, rounding, attempt)
        ]
        if not suspects:
            break
    if suspects and not np.isfinite(value):
        raise InputError(f"the loss is {value} on sample data")
    return suspects
