"""A graph that reads and writes tensors where they lie, by IO binding."""

from collections.abc import Mapping
from typing import Any

from fedort.core.arrays import Array
from fedort.engine.gpu.resident import Rows
from fedort.engine.runtime import in_turn
from fedort.engine.tensors import Tensor


class BoundGraph:
    """A session, bound to tensors that stay on their device. A run binds only the batch anew.

    Inputs that are not among the tensors come with the batch. An output whose tensor is None is left to ORT.
    """

    @in_turn
    def __init__(self, session: Any, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        names = [value.name for value in session.get_inputs()]
        self._session, self._binding = session, session.io_binding()
        self._inputs = {name: inputs[name] for name in names if name in inputs}
        self._per_batch = [name for name in names if name not in inputs]
        # Binding copies an input whose reader is on another device, so with a GPU it is done for each run.
        self._rebinds = len(session.get_providers()) > 1
        self._bind_inputs()
        for name, tensor in outputs.items():
            if tensor is None:
                self._binding.bind_output(name)
            else:
                self._binding.bind_ortvalue_output(name, tensor)

    @in_turn
    def run(self, batch: Mapping[str, Array]) -> None:
        if self._rebinds:
            self._bind_inputs()
        for name in self._per_batch:
            if isinstance(values := batch[name], Rows):
                self._binding.bind_ortvalue_input(name, values.gathered())
            else:
                self._binding.bind_cpu_input(name, values)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)

    def _bind_inputs(self) -> None:
        for name, tensor in self._inputs.items():
            self._binding.bind_ortvalue_input(name, tensor)
