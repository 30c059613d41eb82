"""Any of the model's values, computed outside an engine: to trace an algorithm, or run one eagerly."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from fedort.core.arrays import Array
from fedort.core.errors import suggestion
from fedort.engine.compute import DEFAULT
from fedort.engine.faults import run_error
from fedort.engine.graph_files import graph_session
from fedort.engine.module import random_key
from fedort.engine.parts import PartGraphs
from fedort.engine.probing import giving
from fedort.graph.proto import dependents, drop_unused
from fedort.rounds.program import MODEL, Part
from fedort.store.bundle import EXPOSED, IN_THE_LOSS, LOSS, RANDOM_KEY, TEMPLATE, Bundle


class ModelValues:
    """Finds the model's values by name, and computes them. `batches` gives two made-up ones."""

    def __init__(
        self,
        bundle: Bundle,
        batches: Callable[[], Sequence[Mapping[str, Array]]],
        parts: Mapping[str, Part] | None = None,
    ) -> None:
        self.bundle, self.parts, self._batches = bundle, dict(parts or {}), batches
        self.fields = [field.name for field in bundle.signature]
        engine = "training" if bundle.index.not_portable else "portable"
        self._graphs = PartGraphs(bundle, self.parts, engine, DEFAULT.forms, engine == "training")
        self._sessions: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._samples: dict[str, list[Array]] = {}

    def find(self, name: str) -> str:
        """The graph's name for a value. Raises KeyError with advice."""
        if name in ("fedort/output", "fedort/features"):
            return self._output if name == "fedort/output" else self._features
        if name in (*self._makers, *self.fields):
            return name
        template = onnx.load_model(self.bundle.folder / TEMPLATE, load_external_data=False).graph
        if any(name in node.output for node in template.node):
            raise KeyError(
                f'the loss does not need {name}, so it is left out; keep it with model.expose = ["{name}"]'
            )
        named = [value for value in self._makers if not value.startswith("fedort/")]
        raise KeyError(f"the model has no value named {name}; {suggestion(name, named[::-1])}")

    def samples(self, name: str) -> list[Array]:
        """A value of the untrained model, or an array of the batch, for each made-up batch."""
        if name not in self._samples:
            weights = self.bundle.manifest.split(self.bundle.initial_weights())
            self._samples[name] = [
                batch[name] if name in batch else self.compute(MODEL, [name], {**weights, **batch}, 0)[0]
                for batch in self._batches()
            ]
        return self._samples[name]

    def compute(self, part: str, names: Sequence[str], feeds: Mapping[str, Array], key: int) -> list[Array]:
        """Some values of a part, from the parameters and a batch."""
        if (part, tuple(names)) not in self._sessions:
            model = giving(self._graphs.find(part, names)[1], names)
            optimize = part == MODEL or self.parts[part].optimize
            self._sessions[part, tuple(names)] = graph_session(model, self.bundle, DEFAULT, optimize)
        session, given = self._sessions[part, tuple(names)], {**feeds, RANDOM_KEY: random_key(key)}
        try:
            return list(
                session.run(
                    None,
                    {x.name: np.array(given[x.name], copy=None, order="C") for x in session.get_inputs()},
                )
            )
        except Exception as error:  # ORT's errors share no narrower base
            raise run_error("the algorithm's batch", error) from None

    @cached_property
    def _makers(self) -> dict[str, onnx.NodeProto]:
        """The node behind each value of the forward pass, in order."""
        graph = onnx.GraphProto()
        graph.CopyFrom(self._graphs.portable(MODEL).graph)
        exposed = [y.name for y in graph.output if y.name.startswith(EXPOSED)]
        del graph.output[:]
        drop_unused(graph, spared=[LOSS, *exposed])
        return {y: node for node in graph.node for y in node.output if y}

    @cached_property
    def _from_data(self) -> set[str]:
        return dependents(self._graphs.portable(MODEL).graph, self.fields, stops=("Shape", "Size"))

    @cached_property
    def _output(self) -> str:
        in_the_loss = {name for name, node in self._makers.items() if node.doc_string.startswith(IN_THE_LOSS)}
        read = (x for name, node in self._makers.items() if name in in_the_loss for x in node.input)
        for name in read:
            if name in self._makers and name in self._from_data - in_the_loss:
                return name
        raise KeyError("this bundle does not say which value is its output; read it by name, as model[name]")

    @cached_property
    def _features(self) -> str:
        name = self._output
        while name in self._makers:
            operands = [x for x in self._makers[name].input if x in self._from_data]
            if len(operands) != 1:
                break
            if self._makers[name].op_type in ("Gemm", "MatMul", "Conv"):
                return operands[0]
            name = operands[0]
        raise KeyError(
            "the model does not end in one linear layer; read a hidden value by name, as model[name]"
        )
