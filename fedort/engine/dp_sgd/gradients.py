"""The sum of a batch's gradients, each example's clipped to a norm."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.data.dataset import Dataset
from fedort.data.text.padding import row_lengths, trimmed
from fedort.engine.compute import Compute
from fedort.engine.dp_sgd.clipping_graph import NORM, PROBED, SCALES, clipping_graph
from fedort.engine.faults import run_error
from fedort.engine.frozen_front import FrozenFront, cut_front
from fedort.engine.graph_files import graph_session
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.module import random_key
from fedort.engine.parts import PartGraphs
from fedort.engine.pieces import loss_weights
from fedort.engine.probing import giving, made_up, made_up_weights, probe_shapes
from fedort.engine.runtime import gist, run_session
from fedort.privacy.clipping import norm_of, shrinkage_from
from fedort.rounds.program import MODEL
from fedort.store.bundle import GRADIENT, RANDOM_KEY, Bundle

log = logging.getLogger(__name__)

_MOST_HELD = 2**25  # values of single examples' gradients at a time
_MARGIN = 1 - 2**-14  # of the norm, for the rounding of the graph's sums in float32
_TOLERANCE = 1e-3
_NO_CLIP = 1e30


class ClippedGradients:
    """Clips in one pass where the model's graph allows it and a check agrees, or else one example at a time.

    An example's gradient is that of the loss on it alone, times its class's weight. One that is not finite
    counts as zero, since an error would tell of that example.
    """

    def __init__(self, bundle: Bundle, compute: Compute) -> None:
        self._bundle, self._manifest, self._compute = bundle, bundle.manifest, compute
        self._names = [weight.name for weight in bundle.manifest.trainable]
        graphs, wanted = (
            PartGraphs(bundle, {}, "portable", compute.forms),
            [GRADIENT + n for n in self._names],
        )
        self._plain = _Graph(giving(graphs.find(MODEL, wanted)[1], wanted), bundle, compute)
        self._model = giving(graphs.portable(MODEL), wanted)
        self._front: FrozenFront | None = None
        self.obstacle = ""  # why examples are taken one at a time, if they are
        try:
            self._load_one_pass()
        except Exception as error:  # ORT's errors share no narrower base, and the other way always works
            self.obstacle = gist(error)
            log.info("note: DP-SGD takes one example at a time, which is slower: %s", self.obstacle)
        del self._model

    def add(
        self, total: Array, weights: Weights, batch: Dataset, norm: float, key: int, piece_size: int | None
    ) -> None:
        """Add the batch's clipped gradients to the flat `total`. `key` decides any dropout."""
        parameters, norm = self._manifest.split(weights), _MARGIN * norm
        try:
            for rows in self._pieces(batch, piece_size):
                piece = trimmed(batch.take(rows), batch.schema, self._bundle.signature)
                if self.obstacle or not self._add_together(
                    total, parameters, piece, norm, key + int(rows[0])
                ):
                    for at, row in enumerate(rows.tolist()):
                        self._add_one(total, parameters, piece.take(slice(at, at + 1)), norm, key + row)
        except Exception as error:  # ORT's errors share no narrower base
            raise run_error(batch.source, error) from None

    def _pieces(self, batch: Dataset, size: int | None) -> Iterator[Array]:
        """Rows of text share a piece only with others of their length, since a model may see its padding."""
        lengths = row_lengths(batch, batch.schema, self._bundle.signature)
        lengths = np.zeros(len(batch)) if lengths is None else lengths
        size = len(batch) if self.obstacle else size or self._piece_size
        for rows in (np.flatnonzero(lengths == length) for length in np.unique(lengths)):
            yield from np.split(rows, range(size, len(rows), size))

    def _add_one(
        self, total: Array, parameters: Mapping[str, Array], one: Dataset, norm: float, key: int
    ) -> None:
        (weight,), (labels,) = loss_weights(one, self._bundle)
        gradient, scale = _joined(self._plain.run({**parameters, **one.arrays}, key)), weight / max(1, labels)
        if math.isfinite(length := scale * norm_of(gradient)):
            gradient *= np.float32(scale) * shrinkage_from(length, norm)
            total += gradient

    def _add_together(
        self, total: Array, parameters: Mapping[str, Array], piece: Dataset, norm: float, key: int
    ) -> bool:
        norms, sums = self._one_pass(parameters, piece, self._scales(piece), norm, key)
        if not math.isfinite(norms.sum()):
            return False
        for weight, values in zip(self._manifest.trainable, sums, strict=True):
            total[weight.offset : weight.offset + weight.size] += values.ravel()
        return True

    def _one_pass(
        self, parameters: Mapping[str, Array], batch: Dataset, scales: Array, norm: float, key: int = 0
    ) -> tuple[Array, list[Array]]:
        given = {SCALES: scales.astype(np.float32), NORM: np.array(norm, np.float32)}
        norms, *sums = self._clipping.run({**parameters, **self._arrays(batch), **given}, key)
        return norms, sums

    def _arrays(self, batch: Dataset) -> Mapping[str, Array]:
        return self._front(batch.arrays, remember=not batch.schema.augment) if self._front else batch.arrays

    def _scales(self, batch: Dataset) -> Array:
        """What undoes the loss's division for each example, so that no other example bears on it."""
        weights, labels = loss_weights(batch, self._bundle)
        return np.asarray(weights.sum() / np.maximum(labels, 1))

    def _load_one_pass(self) -> None:
        bundle, model = self._bundle, self._model
        if (
            not bundle.has_built_in_loss
            or len(bundle.index.settings["loss"]) > 1
            or not bundle.index.prediction
        ):
            raise Unsupported("it is not known how this loss weighs a batch's examples")
        self._front = cut_front(model, bundle, self._compute)
        examples = _ragged(made_up(bundle, sum(PROBED)), bundle)
        small, large = examples.take(np.array([0, 3])), examples.take(slice(PROBED[1]))
        feeds = [
            {**self._made_up_weights, **self._arrays(b), RANDOM_KEY: random_key(0)} for b in (small, large)
        ]
        has_free_axes = any(None in field.shape for field in bundle.signature)
        shapes = [probe_shapes(model, bundle, given) for given in feeds]
        graph, held = clipping_graph(model, self._manifest, shapes, has_free_axes)
        self._clipping, self._piece_size = (
            _Graph(graph, bundle, self._compute),
            max(1, _MOST_HELD // max(1, held)),
        )
        self._check(_Graph(model, bundle, self._compute).run(feeds[1], 0), small, large)
        del self._made_up_weights

    def _check(self, plain: list[Array], small: Dataset, large: Dataset) -> None:
        """The parts must add up to the gradient, have the claimed norms, and be each example's own."""

        def part(batch: Dataset, row: int) -> tuple[float, list[Array]]:
            scales = self._scales(batch) * (np.arange(len(batch)) == row)
            norms, sums = self._one_pass(self._made_up_weights, batch, scales, _NO_CLIP)
            return norms[row], [values.ravel() for values in sums]

        total = [np.zeros(values.size) for values in plain]
        for row, scale in reversed(list(enumerate(self._scales(large)))):
            claimed, own = part(large, row)
            if not abs(claimed - norm_of(*own)) <= _TOLERANCE / 10 * claimed:
                raise Unsupported("the examples' norms come out wrong on made-up data")
            total = [so_far + values / scale for so_far, values in zip(total, own, strict=True)]
        if not (_agree(total, plain) and _agree(part(small, 0)[1], own)):
            raise Unsupported("the examples' gradients cannot be told apart on made-up data")

    @cached_property
    def _made_up_weights(self) -> dict[str, Array]:
        """With a run's own weights, the check could differ between workers."""
        return made_up_weights(self._manifest)


class _Graph:
    """A session that picks its own inputs from what it is offered."""

    def __init__(self, model: Any, bundle: Bundle, compute: Compute) -> None:
        self._session = graph_session(model, bundle, compute)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in model.graph.output]

    def run(self, offered: Mapping[str, Array], key: int) -> list[Array]:
        given = {**offered, RANDOM_KEY: random_key(key % 2**64)}
        feeds = {name: np.array(given[name], copy=None, order="C") for name in self._inputs}
        return run_session(self._session, feeds, self._outputs)


def _ragged(examples: Dataset, bundle: Bundle) -> Dataset:
    """The examples with differing numbers of labels that count, wherever some may be left out."""
    arrays = dict(examples.arrays)
    for field in bundle.signature:
        if field.ignored is not None and (rows := arrays[field.name].reshape(len(examples), -1)).shape[1] > 3:
            rows[1, -1:], rows[2, -2:] = field.ignored, field.ignored
    return Dataset(arrays, examples.source)


def _agree(found: list[Array], expected: list[Array]) -> bool:
    floor = _TOLERANCE * norm_of(*(values.ravel() for values in expected))
    pairs = ((a.ravel(), b.ravel()) for a, b in zip(found, expected, strict=True))
    return floor > 0 and all(norm_of(a - b) <= _TOLERANCE * (norm_of(b) + floor) for a, b in pairs)


def _joined(parts: list[Array]) -> Array:
    return np.concatenate([values.ravel() for values in parts])
