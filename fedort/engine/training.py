"""The training engine: `onnxruntime.training.api.Module`, which changes its parameters in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from fedort.core.arrays import Array, Weights
from fedort.engine.binding import BoundGraph
from fedort.engine.gpu.resident import Rows
from fedort.engine.graph_files import beside_constants, for_device, graph_session
from fedort.engine.in_place import (
    add_gradient_buffers,
    keep_buffers_on_gpu,
    nominal_checkpoint,
    shield,
    write_results,
)
from fedort.engine.linking import Linked, add_outputs
from fedort.engine.module import Runner, TrainingModule
from fedort.engine.runtime import ort, session_options, training_module
from fedort.engine.tensors import Tensor
from fedort.graph.proto import ProtoGraph
from fedort.store.bundle import CHECKPOINT

_core = ort.capi._pybind_state
_on_host = ort.OrtValue.ortvalue_from_numpy  # the array must be contiguous, and outlive the value


class OrtModule(TrainingModule):
    """Keeps the parameters in a `Module`, and moves them through its contiguous buffer.

    The Module runs the step. A program's other stages are sessions that are bound to the same tensors.
    """

    engine = "training"

    def _load(self, linked: Linked, is_main: bool) -> Runner:
        graph, outputs = linked.model.graph, dict[str, str]()
        unread = linked.results.keys() - {value.name for value in graph.input}
        if not is_main and unread == linked.results.keys():  # so they can be written as they are computed
            outputs = add_outputs(linked)
        elif linked.results:
            for name in sorted(unread):
                ProtoGraph(graph, "").add_input(self._shapes[name], name)
            write_results(graph, linked.results)
            if self._compute.gpu is not None:
                shield(graph, linked.results)
        if is_main:
            return self._load_module(linked.model)
        session = graph_session(linked.model, self.bundle, self._compute, self._optimize)

        def bind() -> BoundGraph:
            names = (value.name for value in session.get_outputs())
            return BoundGraph(
                session, self._tensors, {y: self._tensors[outputs[y]] if outputs else None for y in names}
            )

        bound = self._until_moved(bind)

        def run(batch: Mapping[str, Array]) -> float:
            bound().run(batch)
            return 0

        return run

    def _load_module(self, model: onnx.ModelProto) -> Runner:
        api, bundle = training_module("api"), self.bundle
        add_gradient_buffers(model.graph, self.manifest)
        if self._compute.gpu:
            keep_buffers_on_gpu(model.graph, self.manifest)
        options = session_options(
            self._compute.threads, self._optimize and bundle.index.optimize, with_kernels=True
        )
        model, self._constants = for_device(model, bundle, self._compute, options)
        with beside_constants(model, bundle) as path:  # a Module loads only from paths
            path.with_name(CHECKPOINT).write_bytes(nominal_checkpoint(self.manifest))
            self._state = api.CheckpointState.load_checkpoint(path.with_name(CHECKPOINT))
            self._module = api.Module(path, self._state, device=self._compute.device, session_options=options)
        self._input_names: list[str] = self._module.input_names()
        self._per_batch = [name for name in self._input_names if name not in self._tensors]
        self._feeds = self._until_moved(self._make_feeds)
        return self._train_step

    def _copy_in(self, weights: Weights) -> None:
        buffer = _core.OrtValue.ortvalue_from_numpy(weights, self._module._device)
        self._module.copy_buffer_to_parameters(buffer, trainable_only=False)
        if self.manifest.parameters[0].name not in self._tensors:  # the first copy has allocated them
            found = self._state.parameters
            self._tensors |= {
                p.name: ort.OrtValue(found[p.name]._parameter.data) for p in self.manifest.parameters
            }

    def _copy_out(self) -> Weights:
        weights: Weights = self._module.get_contiguous_parameters(trainable_only=False).numpy()
        return weights

    def _make_feeds(self, *kinds: tuple[tuple[int, ...], Any]) -> tuple[list[Array], Any]:
        """Arrays to copy batches of these shapes and types into, and the Module's inputs with them."""
        arrays = [np.empty(*kind) for kind in kinds]
        return arrays, self._listed([_on_host(array) for array in arrays])

    def _listed(self, batch: list[Tensor]) -> Any:
        values, feeds = self._tensors | dict(zip(self._per_batch, batch, strict=True)), _core.OrtValueVector()
        for name in self._input_names:
            feeds.push_back(values[name]._ortvalue)
        return feeds

    def _train_step(self, batch: Mapping[str, Array]) -> float:
        # What the Module's own call does, without its work for each of the optimizer's tensors.
        given, fetches = [batch[name] for name in self._per_batch], _core.OrtValueVector()
        if self._resident:  # on a GPU, where some of a batch may be already
            placed = [
                x.gathered() if isinstance(x, Rows) else _on_host(np.ascontiguousarray(x)) for x in given
            ]
            feeds = self._listed(placed)
        else:
            arrays, feeds = self._feeds(*((array.shape, array.dtype) for array in given))
            for array, values in zip(arrays, given, strict=True):
                array[...] = values
        self._module._model.train_step_with_ort_values(feeds, fetches)
        return float(fetches[0].numpy())
