"""Applies `data.augment` to training batches."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial

import numpy as np

from fedort.config.settings import Augmentation, Schema
from fedort.core.arrays import Array
from fedort.core.randomness import derive
from fedort.core.signature import Signature
from fedort.data.augmentation import transforms
from fedort.data.augmentation.canvas import MOVING, canvas_of, check_augment
from fedort.data.augmentation.transforms import Draws
from fedort.data.dataset import Dataset
from fedort.data.schema.preprocessing import mean_and_std


def augmented(
    batches: Iterable[Dataset], schema: Schema, signature: Signature, seed: int
) -> Iterator[Dataset]:
    """The batches, with the schema's augmentations drawn afresh for the first input of each."""
    if not schema.augment:
        yield from batches
        return
    name = signature[0].name
    # Where the model leaves sizes free, only a batch shows them.
    augmenter = lru_cache(maxsize=1)(partial(_Augmenter, schema, signature))
    for step, batch in enumerate(batches, 1):
        values = batch.arrays[name]
        values = augmenter(values.shape[1:])(values, Draws(derive(seed, "augment", step)))
        yield Dataset({**batch.arrays, name: values}, batch.source, schema=schema)


class _Augmenter:
    """Transforms preprocessed examples of one shape, as if that had been done before `mean` and `std`."""

    def __init__(self, schema: Schema, signature: Signature, shape: tuple[int, ...]) -> None:
        check_augment(schema, signature, shape)
        self._entries = [entry.resolved() for entry in schema.augment]
        canvas = canvas_of(schema, signature[0], shape)
        self._axes = canvas.axes if canvas else shape or (1,)
        mean, std = mean_and_std(schema, signature[0])
        # A flat or 2-D picture may have a mean for each column, which must stay behind when pixels move.
        self._by_place = len(shape) < 3 and max(mean.size, std.size) > 1
        unit = 1 / std if canvas and not self._by_place else 1
        self._mean, self._std, self._black, self._white, self._noise_unit = (
            np.broadcast_to(values, shape or (1,)).reshape(self._axes).astype(np.float32)
            for values in (mean, std, (0 - mean) / std, (1 - mean) / std, unit)
        )

    def __call__(self, batch: Array, draws: Draws) -> Array:
        values = batch.reshape(len(batch), *self._axes)
        for entry in self._entries:
            if entry.p == 1:
                values = self._transformed(entry, values, draws).astype(batch.dtype, copy=False)
            elif len(chosen := np.flatnonzero(draws.uniform(len(values)) < (entry.p or 0))):
                values = values.copy()
                values[chosen] = self._transformed(entry, values[chosen], draws)
        return np.ascontiguousarray(values).reshape(batch.shape)

    def _transformed(self, entry: Augmentation, values: Array, draws: Draws) -> Array:
        if entry.kind in MOVING and self._by_place:
            raw = _moved(entry, values * self._std + self._mean, draws, np.zeros(1))
            return np.asarray((raw - self._mean) / self._std)
        if entry.kind in MOVING:
            return _moved(entry, values, draws, self._black[:, :1, :1])
        if entry.kind == "cutout":
            return transforms.cutout(values, draws, entry.size or min(values.shape[2:4]) // 2)
        noisy = transforms.noise(values, draws, self._noise_unit * np.float32(entry.sigma))
        return noisy.clip(self._black, self._white) if entry.clip else noisy


def _moved(entry: Augmentation, pictures: Array, draws: Draws, black: Array) -> Array:
    if entry.kind == "flip":
        return transforms.flip(pictures, entry.direction)
    if entry.kind == "crop":
        return transforms.crop(pictures, draws, entry.padding or 0, entry.padding_mode, black)
    return transforms.rotate(pictures, draws, entry.angles, entry.interpolation == "bilinear", black)
