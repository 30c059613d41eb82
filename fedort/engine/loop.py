"""Local training: shuffled batches through a module."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from fedort.config.settings import LocalSettings
from fedort.core.errors import DivergedError
from fedort.core.randomness import derive, permutation
from fedort.data.augmentation.augmenter import augmented
from fedort.data.dataset import Dataset
from fedort.data.text.padding import trimmed
from fedort.engine.module import Learner
from fedort.engine.pieces import cuts
from fedort.store.bundle import Bundle

_GATHERED_BYTES = 2**18


@dataclass(frozen=True)
class Progress:
    """How far training has come."""

    steps: int
    examples: int
    loss: float  # the example-weighted mean over all batches so far
    batch_loss: float


class Loaded(Protocol):
    """What it takes to plan a model's batches."""

    bundle: Bundle
    is_random: bool


def fit(
    module: Learner,
    data: Dataset,
    local: LocalSettings,
    seed: int,
    on_step: Callable[[Progress], bool | None] | None = None,
) -> Progress:
    """Run `begin`, the epochs or steps of `local`, and `finish`. `on_step` ends the steps with True."""
    if local.examples_seen(len(data)) >= len(data):  # or its batches are less to send than all of it
        data = module.hold(data)
    begin(module, data, local, seed)
    examples, total = 0, 0.0
    for step, (batch, key) in enumerate(plan_steps(module, data, local, seed), 1):
        loss = module.step(batch, key)
        if not math.isfinite(loss):
            raise DivergedError(f"training diverged: the loss became {loss} at step {step}")
        examples += (size := len(batch))
        total += loss * size
        if on_step and on_step(Progress(step, examples, total / examples, loss)):
            break
    module.set_scalars(steps=step)
    module.run("finish", partial(_in_order, module, data, local.micro_batch_size or local.batch_size, seed))
    return Progress(step, examples, total / examples, loss)


def begin(module: Learner, data: Dataset, local: LocalSettings, seed: int) -> None:
    """Set the round's scalars, and run the algorithm's `begin`."""
    module.set_scalars(
        lr=local.lr, examples=len(data), total_steps=local.step_count(len(data)), steps=0, epoch=0
    )
    module.run("begin", partial(_in_order, module, data, local.micro_batch_size or local.batch_size, seed))


def plan_steps(
    module: Learner, data: Dataset, local: LocalSettings, seed: int
) -> Iterator[tuple[Dataset, int]]:
    """The same as `plan_batches`, and it sets each step's scalars."""
    per_epoch = math.ceil(len(data) / local.batch_size)
    for step, planned in enumerate(plan_batches(module, data, local, seed)):
        module.set_scalars(steps=step, epoch=step // per_epoch)
        yield planned


def plan_batches(
    model: Loaded, data: Dataset, local: LocalSettings, seed: int
) -> Iterator[tuple[Dataset, int]]:
    """Each step's batch, and the key that decides its dropout and noise."""
    batches = _batches(
        data, local.batch_size, local.step_count(len(data)), seed, model.bundle.index.smallest_batch
    )
    for step, batch in enumerate(augmented(batches, data.schema, model.bundle.signature, seed), 1):
        yield (
            trimmed(batch, data.schema, model.bundle.signature),
            derive(seed, "step", step) if model.is_random else 0,
        )


def _in_order(module: Learner, data: Dataset, size: int, seed: int) -> Iterator[tuple[Dataset, int]]:
    """All the data once, for `client.average`. The scalar `share` is each batch's part of the whole."""
    for rows in cuts(len(data), size, module.bundle):
        module.set_scalars(share=(rows.stop - rows.start) / len(data))
        yield (
            trimmed(data.take(rows), data.schema, module.bundle.signature),
            derive(seed, "average", rows.start),
        )


def _batches(data: Dataset, size: int, steps: int, seed: int, smallest: int) -> Iterator[Dataset]:
    """Shuffled batches, for as many epochs as the steps take.

    Small ones are gathered several at a time, since each reading has a cost of its own.
    """
    span = size  # the first shows how large they are
    for epoch in itertools.count():
        order = permutation(len(data), seed, "epoch", epoch)
        if 0 < (left := len(order) % size) < smallest:
            # Dropping the batch would change the number of steps, which the server counts on.
            order = np.concatenate([order[:-left], order[-size:]])
        order = order[: steps * size]
        while len(order):
            arrays, count, order = data.take(order[:span]).arrays, min(span, len(order)), order[span:]
            span = size * max(
                1, _GATHERED_BYTES * count // (size * max(1, sum(a.nbytes for a in arrays.values())))
            )
            for at in range(0, count, size):
                steps -= 1
                yield Dataset({name: array[at : at + size] for name, array in arrays.items()}, data.source)
        if not steps:
            return
