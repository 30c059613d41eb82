"""The training engine: `onnxruntime.training.api.Module`, which changes its parameters in place."""

from collections.abc import Mapping

from fedort.core.arrays import Array, Weights
from fedort.engine import step_graphs
from fedort.engine.compute import Compute
from fedort.engine.cuda_graphs import shield
from fedort.engine.graph_files import beside_constants, read_graph
from fedort.engine.in_place import make_in_place, nominal_checkpoint
from fedort.engine.module import TrainingModule
from fedort.engine.rules import Rule
from fedort.engine.runtime import ort, session_options, training_module
from fedort.engine.tensors import Tensor
from fedort.store.bundle import CHECKPOINT, PORTABLE_GRAPH, RANDOM_KEY, Bundle

_core = ort.capi._pybind_state


class OrtModule(TrainingModule):
    """Keeps the parameters in a `Module`, and moves them through its contiguous buffer."""

    engine = "training"

    def __init__(self, bundle: Bundle, rule: Rule, compute: Compute, *, fused: bool) -> None:
        api, manifest = training_module("api"), bundle.manifest
        model = read_graph(bundle, name := bundle.gradient_graph(self.engine), compute)
        if name == PORTABLE_GRAPH:
            make_in_place(model, manifest)
        if compute.gpu is not None:
            shield(model.graph, [p.name for p in manifest.parameters])
        fragment = step_graphs.fuse_training(model.graph, manifest, rule) if fused else None
        super().__init__(bundle, rule, compute, fragment)

        options = session_options(compute.threads, bundle.index.optimize)
        with beside_constants(model, bundle) as path:  # a Module loads only from paths
            path.with_name(CHECKPOINT).write_bytes(nominal_checkpoint(manifest))
            self._state = api.CheckpointState.load_checkpoint(path.with_name(CHECKPOINT))
            self._module = api.Module(path, self._state, device=compute.device, session_options=options)
        self._input_names: list[str] = self._module.input_names()
        self.is_random = RANDOM_KEY in self._input_names
        self._fused = fused
        self._cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()

    def parameter(self, name: str) -> Tensor:
        return ort.OrtValue(self._state.parameters[name]._parameter.data)

    def gradient(self, name: str) -> Tensor:
        return ort.OrtValue(self._state.parameters[name]._parameter.grad)

    def _copy_in(self, weights: Weights) -> None:
        buffer = _core.OrtValue.ortvalue_from_numpy(weights, self._module._device)
        self._module.copy_buffer_to_parameters(buffer, trainable_only=False)

    def _copy_out(self) -> Weights:
        weights: Weights = self._module.get_contiguous_parameters(trainable_only=False).numpy()
        return weights

    def _run(self, batch: Mapping[str, Array]) -> float:
        if not self._fused:
            self._module.lazy_reset_grad()
        # What the Module's own call does, without the wrappers that would take a tenth of a small step.
        feeds, fetches = _core.OrtValueVector(), _core.OrtValueVector()
        for name in self._input_names:
            given = batch.get(name)
            wrap = _core.OrtValue.ortvalue_from_numpy
            feeds.push_back(self._tensors[name]._ortvalue if given is None else wrap(given, self._cpu))
        self._module._model.train_step_with_ort_values(feeds, fetches)
        return float(fetches[0].numpy())
