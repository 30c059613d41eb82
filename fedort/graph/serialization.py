"""Between protobuf and onnx-ir, which has no map type for the ZipMap that ends scikit-learn's classifiers."""

import onnx
import onnx_ir as ir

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


def inferred(model: ir.Model) -> dict[str, ir.Value]:
    """The values of a copy of the model, by name, with the types and shapes that ONNX can work out."""
    proto = onnx.shape_inference.infer_shapes(to_proto(model), data_prop=True)
    hide_map_types(proto)
    return ir.convenience.create_value_mapping(ir.serde.deserialize_graph(proto.graph))
