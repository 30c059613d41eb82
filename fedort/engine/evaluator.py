"""The loss, accuracy and scores of given weights. Unlike a training step, this releases the GIL."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.randomness import derive
from fedort.data.dataset import Dataset
from fedort.data.text.padding import trimmed
from fedort.engine.compute import Compute
from fedort.engine.faults import run_error, trying_to
from fedort.engine.frozen_front import cut_front
from fedort.engine.gpu.resident import ResidentData, fed
from fedort.engine.graph_files import graph_session, read_graph
from fedort.engine.module import random_key
from fedort.engine.runtime import cpu_session, run_session
from fedort.engine.tensors import Bank
from fedort.metrics.statistics import Formula, Tally
from fedort.store.bundle import EVAL_GRAPH, EVAL_OUTPUTS, RANDOM_KEY, SCORES, Bundle

log = logging.getLogger(__name__)

# The most examples and input values in a batch: usually, and where the loss needs the examples together.
# Such a loss tends to compare all pairs, which for 8,192 examples takes 256 MiB for each tensor.
_LIMITS, _COUPLED_LIMITS = (256, 2**19), (8192, 2**23)
_VALUES_PER_INDEX = 128  # an integer input is usually looked up in a table, and grows


@dataclass(frozen=True)
class Score:
    """A model's mean loss on some data, and how many labels it predicted."""

    loss: float
    correct: int
    labels: int  # how many were judged; none, unless the model is a classifier

    def as_metrics(self, prefix: str = "") -> dict[str, float]:
        accuracy = {f"{prefix}accuracy": self.correct / self.labels} if self.labels else {}
        return {f"{prefix}loss": self.loss} | accuracy


class Evaluator:
    """Scores weights on data.

    With several `lanes`, that many batches are scored at once, which changes no bit of the result.
    """

    def __init__(self, bundle: Bundle, compute: Compute, lanes: int = 1) -> None:
        self._lanes = lanes
        self._manifest, self._signature = bundle.manifest, bundle.signature
        self._coupled, self._warned = bundle.index.couples_examples, False
        with trying_to("load the model"):
            # ORT would send arrays to a GPU again with each batch. On the CPU, arrays are the quicker.
            shapes = {p.name: p.shape for p in self._manifest.parameters}
            self._placed = Bank(shapes, gpu) if (gpu := compute.gpu) else None
            self._resident = ResidentData(gpu, bundle.signature) if gpu else None
            self._front = cut_front(model := read_graph(bundle, EVAL_GRAPH, compute), bundle, compute)
            self._session = graph_session(model, bundle, compute, is_occasional=True)
        self._per_batch = {x.name for x in self._session.get_inputs()} - {
            p.name for p in self._manifest.parameters
        }

    def score(
        self,
        weights: Weights,
        data: Dataset,
        tally: Tally | None = None,
        on_batch: Callable[[], object] = object,
    ) -> Score:
        """The loss as if all the data were one batch, whatever its class weights or ignored labels.

        A `tally` is given each batch's scores and targets.
        """
        parameters, size = self._manifest.split(weights), self._batch_size(data)
        if self._placed and self._resident:
            with trying_to("take the weights and the data"):
                self._placed.write(weights)
                parameters, data = self._placed.tensors, data if self._front else self._resident(data)

        def run(at: int, batch: Dataset) -> Any:
            key = {RANDOM_KEY: random_key(derive(0, "evaluate", at))} if RANDOM_KEY in self._per_batch else {}
            try:
                arrays = {**(self._front(batch.arrays) if self._front else batch.arrays), **key}
                given = parameters | {name: fed(arrays[name]) for name in self._per_batch}
                return batch, run_session(self._session, given, (*EVAL_OUTPUTS, *[SCORES] * bool(tally)))
            except Exception as error:  # ORT's errors share no narrower base
                raise run_error(data.source, error) from None

        batches = (
            (at, trimmed(data.take(slice(at, at + size)), data.schema, self._signature))
            for at in range(0, len(data), size)
        )
        results = []
        for batch, outputs in (
            starmap(run, batches) if self._lanes == 1 else _in_lanes(run, batches, self._lanes)
        ):
            results.append(outputs[: len(EVAL_OUTPUTS)])
            on_batch()
            if tally:
                tally.add(outputs[-1], np.asarray(batch.arrays[tally.what.target]), data.schema)
        with np.errstate(invalid="ignore"):
            sums, counts, correct, labels = (
                np.sum(r, axis=0, dtype=float) for r in zip(*results, strict=True)
            )
            return Score(float(np.sum(sums / np.where(counts > 0, counts, 1))), int(correct), int(labels))

    def _batch_size(self, data: Dataset) -> int:
        values = sum(
            array[0].size * (1 if array.dtype.kind == "f" else _VALUES_PER_INDEX)
            for array in data.take(slice(1)).arrays.values()
        )
        most_examples, most_values = _COUPLED_LIMITS if self._coupled else _LIMITS
        size = max(1, min(most_examples, most_values // values))
        if not self._coupled or len(data) <= size:
            return size
        size = math.ceil(len(data) / math.ceil(len(data) / size))  # a small last batch would score otherwise
        if not self._warned:
            self._warned = True
            log.warning(
                "%s: the loss couples examples, and %d are too many for one batch, so it is the mean over "
                "batches of %d",
                *(data.source, len(data), size),
            )
        return size


def as_fed(outputs: Array, targets: Array) -> tuple[Array, Array]:
    """The arguments of a user's metric, in the types that its graph takes."""
    return outputs.astype(np.float32), targets.astype(
        np.float32 if targets.dtype.kind == "f" else targets.dtype
    )


def load_formula(graph: bytes) -> Formula:
    """A user's metric, from the graph that was traced from it."""
    with trying_to("load a metric"):
        session = cpu_session(graph, 1)
    return lambda *given: float(
        session.run(None, dict(zip(("output", "target"), as_fed(*given), strict=True)))[0]
    )


def _in_lanes(run: Callable[..., Any], batches: Iterable[tuple[int, Dataset]], lanes: int) -> Iterator[Any]:
    """The batches' results, in order, computed on several threads. This one reads a little ahead."""
    with ThreadPoolExecutor(lanes) as pool:
        under_way: deque[Future[Any]] = deque()
        for batch in batches:
            under_way.append(pool.submit(run, *batch))
            if len(under_way) > 2 * lanes:
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)
