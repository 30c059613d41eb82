"""A model and a program, loaded to train several clients at once."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedort.config.settings import LocalSettings
from fedort.core.arrays import Array
from fedort.data.dataset import Dataset
from fedort.engine.compute import Compute
from fedort.engine.frozen_front import cut_front
from fedort.engine.graph_files import graph_session
from fedort.engine.lockstep.algebra import Stage
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.lockstep.cohort_graph import CLIENTS, RESULT, check_operators, for_cohort
from fedort.engine.lockstep.factoring import find_factorings
from fedort.engine.module import random_key
from fedort.engine.parts import PartGraphs
from fedort.engine.probing import made_up, probe_shapes
from fedort.engine.runtime import run_session
from fedort.rounds.program import MODEL, Program
from fedort.store.bundle import RANDOM_KEY, Bundle

# What things cost, in multiplications of a large product: a run of a graph, a weight in a client's own step,
# a value that is copied, and a multiplication in a small product.
_RUN, _WEIGHT, _COPY, _SMALL = 1_500_000, 70, 15, 2
MAX_HISTORY = 2**22  # values, for one client


class Lockstep:
    """Raises Unsupported if the algebra does not cover the model or the program."""

    def __init__(self, bundle: Bundle, program: Program, compute: Compute) -> None:
        self.bundle, self.program, manifest = bundle, program, bundle.manifest
        if program.of("kept", "server", "sent") or any(stage.over_data for stage in program.stages):
            raise Unsupported("the algorithm keeps or exchanges more than the weights")
        if bundle.index.not_portable:
            raise Unsupported("the bundle has no portable graph")
        self.stages = [(stage.method, Stage(stage.graph)) for stage in program.stages]
        self.calls = sum(stage.calls for _, stage in self.stages)
        model = PartGraphs(bundle, {}, "portable", forms=()).portable(MODEL)
        check_operators(model.graph, {p.name for p in manifest.parameters})
        self._front = cut_front(model, bundle, compute)
        inputs = {value.name for value in model.graph.input}
        check_operators(model.graph, inputs)
        self.is_random = RANDOM_KEY in inputs

        self._per_batch = sorted(inputs - {p.name for p in manifest.parameters})
        batch = made_up(bundle, 2)
        shapes = probe_shapes(
            model, bundle, manifest.split(bundle.initial_weights()) | self.arrays_of(batch, 0)
        )
        self.factorings = find_factorings(model.graph, manifest, shapes)
        self._session = graph_session(for_cohort(model, manifest, self.factorings, shapes), bundle, compute)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name.removeprefix(RESULT) for value in self._session.get_outputs()]
        self._whole = sum(p.size for p in manifest.trainable if p.name not in self.factorings)
        self._factors = [  # each matrix's rows for one value of the data, and the values in a row
            (
                sum(shapes[term.right][0] for term in factoring.terms) / (2 * self._example_size(batch)),
                p.shape[1] + (1 if factoring.is_table else p.shape[0]),
            )
            for p in manifest.trainable
            if (factoring := self.factorings.get(p.name))
        ]

    def pays(self, data: Dataset, local: LocalSettings) -> bool:
        """Whether this client is small enough to gain, and to stay within the memory."""
        if data.stream and not data.stream.repeatable:  # it could not be read again, to train alone after all
            return False
        gradients = self.calls * local.step_count(len(data))
        values = self._example_size(data) * min(local.batch_size, len(data))
        history = gradients * (self._whole + sum(rows * values * width for rows, width in self._factors))
        products = gradients * sum((rows * values) ** 2 * width for rows, width in self._factors)
        together = _RUN / 4 + _WEIGHT * self._whole + _COPY * history / 2 + _SMALL * products
        return history <= MAX_HISTORY and together < _RUN + _WEIGHT * self.bundle.manifest.size

    def arrays_of(self, batch: Dataset, key: int) -> dict[str, Array]:
        """What the graph reads of one client's batch."""
        arrays = self._front(batch.arrays, remember=not batch.schema.augment) if self._front else batch.arrays
        given = {**arrays, RANDOM_KEY: random_key(key)} if self.is_random else arrays
        return {name: given[name] for name in self._per_batch}

    def compute(
        self, batches: Sequence[Mapping[str, Array]], parameters: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The cohort's graph, on batches of one shape."""
        given = {**parameters, CLIENTS: np.array([len(batches)])}
        feeds = {x: given[x] if x in given else np.array([b[x] for b in batches]) for x in self._inputs}
        return dict(
            zip(
                self._outputs,
                run_session(self._session, feeds, [RESULT + y for y in self._outputs]),
                strict=True,
            )
        )

    def _example_size(self, data: Dataset) -> int:
        return sum(array.size for array in data.take(slice(1)).arrays.values())
