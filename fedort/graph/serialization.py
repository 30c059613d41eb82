"""Between protobuf and onnx-ir, which has no map type for the ZipMap that ends scikit-learn's classifiers."""

import onnx
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.core.mapping import LARGE_MODEL, LARGE_TENSOR
from fedort.graph.proto import take

_HIDDEN_TYPE = "fedort.hidden_type"


def hide_map_types(model: onnx.ModelProto) -> None:
    for value in [*model.graph.input, *model.graph.output, *model.graph.value_info]:
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_HIDDEN_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for value in [*proto.graph.input, *proto.graph.output, *proto.graph.value_info]:
        for at, entry in enumerate(value.metadata_props):
            if entry.key == _HIDDEN_TYPE:
                value.type.ParseFromString(bytes.fromhex(entry.value))
                del value.metadata_props[at]
    return proto


def is_large(graph: ir.Graph) -> bool:
    """Whether the weights are so large that no copy of them should be made."""
    return (
        sum(
            value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None
        )
        >= LARGE_MODEL
    )


def with_inputs(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model in protobuf form. A large one's large initializers are inputs, which these arrays feed."""
    proto, arrays = with_stubs(model)
    declared = {value.name for value in proto.graph.input}
    for tensor in take(proto.graph.initializer, lambda tensor: tensor.name in arrays):
        if tensor.name not in declared:
            proto.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    take(proto.graph.value_info, lambda value: value.name in arrays)
    return proto, arrays


def with_stubs(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model in protobuf form. A large one's large initializers are empty, and these are their values."""
    if not is_large(model.graph):
        return to_proto(model), {}
    copy, arrays = model.clone(), {}
    for name, value in copy.graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.nbytes >= LARGE_TENSOR:
            stub = onnx.TensorProto(name=name, data_type=int(tensor.dtype), dims=tensor.shape.numpy())
            arrays[name], value.const_value = tensor.numpy(), ir.serde.TensorProtoTensor(stub)
    return to_proto(copy), arrays


def inferred(model: ir.Model) -> dict[str, ir.Value]:
    """The values of a copy of the model, by name, with the types and shapes that ONNX can work out."""
    proto = onnx.shape_inference.infer_shapes(with_inputs(model)[0], data_prop=True)
    hide_map_types(proto)
    return ir.convenience.create_value_mapping(ir.serde.deserialize_graph(proto.graph))
