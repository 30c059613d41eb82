"""The nodes that a local rule adds to a graph, with a record of the inputs that they need."""

import onnx

from fedort.core.manifest import Parameter
from fedort.engine.in_place import write_in_place
from fedort.graph.builder import Value, building_into, op
from fedort.graph.proto import ProtoGraph, Symbol


class Fragment(ProtoGraph):
    """A local rule's nodes and inputs.

    In standard operators. A tensor's next value becomes an output, for the caller to put in its place.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(graph, "fedort/rule/")
        self.inputs: dict[str, tuple[int, ...]] = {}  # all that were added, with their shapes
        self.states: list[str] = []
        self.references: dict[str, str] = {}  # by the name of the weight
        self.results: dict[str, str] = {}  # for each output, the tensor whose next value it is

    def scalar(self, name: str) -> Value:
        """An input that is set before each step."""
        return Symbol(name) if name in self.inputs else self._input((), name)

    def state(self, shape: tuple[int, ...]) -> Value:
        """An input that starts at zero and lasts from step to step."""
        self.states.append((value := self._input(shape)).name)
        return value

    def reference(self, weight: Parameter) -> Value:
        """An input of the weight's shape, which is set before each round."""
        self.references[weight.name] = (value := self._input(weight.shape)).name
        return value

    def add_to(self, tensor: Value, change: Value) -> None:
        self.store(tensor, tensor + change)

    def store(self, tensor: Value, value: Value) -> Value:
        """Make `value` the tensor's next. It may overwrite the tensor, so other reads must come first."""
        self.results[value.name] = tensor.name
        self.add_output(value)
        return value

    def _input(self, shape: tuple[int, ...], name: str = "") -> Symbol:
        self.inputs[(value := self.add_input(shape, name)).name] = shape
        return value


class InPlaceFragment(Fragment):
    """Changes tensors with the training engine's own operator, once every value in `after` has been computed.

    Waiting matters in a fused graph, whose backward pass must have finished reading the weights.
    """

    def __init__(self, graph: onnx.GraphProto, after: list[str]) -> None:
        super().__init__(graph)
        with building_into(self):
            self._true = op.Group(*map(Symbol, after), domain="com.microsoft")
            self._false = op.Not(self._true)

    def add_to(self, tensor: Value, change: Value) -> None:
        write_in_place(self, tensor, change, overwrite=self._false)

    def store(self, tensor: Value, value: Value) -> Value:
        write_in_place(self, tensor, value, overwrite=self._true)
        return value
