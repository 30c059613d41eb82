"""A graph that reads and writes tensors where they lie, by IO binding."""

from collections.abc import Mapping
from typing import Any

from fedort.core.arrays import Array
from fedort.engine.tensors import Tensor


class BoundGraph:
    """A session whose inputs and outputs are bound to tensors that stay on their device."""

    def __init__(self, session: Any) -> None:
        self.input_names = [value.name for value in session.get_inputs()]
        self.output_names = [value.name for value in session.get_outputs()]
        self._session = session
        self._binding = session.io_binding()

    def run(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], batch: Mapping[str, Array]
    ) -> None:
        """Run it once. An output whose tensor is None is left to ORT.

        Everything is bound anew, since binding copies an input whose reader is on another device.
        """
        binding = self._binding
        for name in self.input_names:
            if name in batch:
                binding.bind_cpu_input(name, batch[name])
            else:
                binding.bind_ortvalue_input(name, inputs[name])
        for name, tensor in outputs.items():
            if tensor is None:
                binding.bind_output(name)
            else:
                binding.bind_ortvalue_output(name, tensor)
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
