"""A few nodes to add to a graph, with the inputs that they need."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedort.core.manifest import Parameter
from fedort.store.bundle import HIDDEN_OUTPUT


class Fragment:
    """Builds standard nodes. A tensor's next value becomes an output, for the caller to put in its place."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.inputs: dict[str, tuple[int, ...]] = {}  # all that were added, with their shapes
        self.states: list[str] = []
        self.references: dict[str, str] = {}  # by the name of the weight
        self.results: dict[str, str] = {}  # for each output, the tensor whose next value it is
        self._graph = graph
        self._count = 0

    def op(self, op_type: str, *inputs: str | float) -> str:
        return self._node(op_type, [x if isinstance(x, str) else self._constant(x) for x in inputs])

    def scalar(self, name: str) -> str:
        """An input that is set before each step."""
        return name if name in self.inputs else self._input((), name)

    def state(self, shape: tuple[int, ...]) -> str:
        """An input that starts at zero and lasts from step to step."""
        self.states.append(self._input(shape))
        return self.states[-1]

    def reference(self, weight: Parameter) -> str:
        """An input like the weight, which is set before each round."""
        self.references[weight.name] = self._input(weight.shape)
        return self.references[weight.name]

    def add_to(self, tensor: str, change: str) -> None:
        self.store(tensor, self.op("Add", tensor, change))

    def store(self, tensor: str, value: str) -> str:
        """Whatever else reads the tensor must come before `value`, which may be written straight over it."""
        self.results[value] = tensor
        self._graph.output.append(helper.make_tensor_value_info(value, TensorProto.FLOAT, None))
        return value

    def _input(self, shape: tuple[int, ...], name: str = "") -> str:
        name = name or self._name()
        self.inputs[name] = shape
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def _constant(self, value: float) -> str:
        name = self._name()
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def _node(self, op_type: str, inputs: list[str], domain: str = "", suffix: str = "") -> str:
        output = self._name() + suffix
        self._graph.node.append(helper.make_node(op_type, inputs, [output], domain=domain))
        return output

    def _name(self) -> str:
        self._count += 1
        return f"fedort/rule/{self._count}"


class InPlaceFragment(Fragment):
    """Changes tensors with the training engine's own operator, once every value in `after` has been computed.

    Waiting matters in a fused graph, whose backward pass must have finished reading the weights.
    """

    def __init__(self, graph: onnx.GraphProto, after: list[str]) -> None:
        super().__init__(graph)
        self._true = self._node("Group", after, "com.microsoft")
        self._false = self.op("Not", self._true)

    def add_to(self, tensor: str, change: str) -> None:
        self._write(tensor, change, overwrite=self._false)

    def store(self, tensor: str, value: str) -> str:
        self._write(tensor, value, overwrite=self._true)
        return value

    def _write(self, tensor: str, value: str, overwrite: str) -> None:
        done = self._node("InPlaceAccumulatorV2", [tensor, value, overwrite], "com.microsoft", HIDDEN_OUTPUT)
        self._graph.output.append(helper.make_tensor_value_info(done, TensorProto.BOOL, None))
