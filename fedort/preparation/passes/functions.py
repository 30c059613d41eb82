"""Inline local functions, and spell out standard operators that are defined by a function."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from fedort.graph.builder import OPSET
from fedort.graph.nodes import fresh_name
from fedort.graph.structure import replace

# In opset 21, but without a gradient rule or a seeded form of their own, or without a later mode.
_COMPOSITES = {
    "AffineGrid", "CenterCropPad", "GroupNormalization", "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SpaceToDepth",
}  # fmt: skip
_DOMAIN = "fedort.expanded"


def inline_functions(model: ir.Model) -> int:
    count = len(model.functions)
    if count:
        common.InlinePass()(model)
    common.NameFixPass()(model)  # which also names every node, for messages
    return count


def expand_operators(model: ir.Model) -> int:
    """Replace the operators that ORT 1.19 lacks with their definitions.

    Definitions may use other such operators, and need their inputs' types, so this goes in waves.
    """
    count = 0
    while nodes := [node for node in model.graph.all_nodes() if _definition(node, model.opset_imports[""])]:
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        for node in nodes:
            _call_definition(node, model)
        count += inline_functions(model)
        del model.opset_imports[_DOMAIN]
    return count


def _definition(node: ir.Node, opset: int) -> Any:
    """The operator's schema, if its definition should take its place."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return None
    if onnx.defs.has(node.op_type, OPSET) and node.op_type not in _COMPOSITES:
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _call_definition(node: ir.Node, model: ir.Model) -> None:
    opset = model.opset_imports[""]
    schema = _definition(node, opset)
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.type:
            node.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    if schema.has_function:
        body = schema.get_function_with_opset_version(_best(schema.function_opset_versions, opset))
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            _best(schema.context_dependent_function_opset_versions, opset),
            ir.serde.serialize_node(node).SerializeToString(),
            [_type_of(value).SerializeToString() for value in node.inputs],
        )
    proto = onnx.FunctionProto.FromString(body)
    node.domain, node.op_type = proto.domain, proto.name = _DOMAIN, fresh_name()
    del proto.opset_import[:]
    defined = {name for inner in proto.node for name in inner.output}
    wanted = [
        (name, value) for name, value in zip(proto.output, node.outputs, strict=False) if name in defined
    ]
    proto.output[:] = [
        name for name, _ in wanted
    ]  # a definition leaves out the optional outputs not asked for
    _keep_outputs(node, [value for _, value in wanted])
    function = ir.serde.deserialize_function(proto)
    model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = 1


def _keep_outputs(node: ir.Node, kept: list[ir.Value]) -> None:
    """Close the gaps that absent outputs leave."""
    for place, value in zip(node.outputs, kept, strict=False):
        if place is not value:
            place.name = fresh_name()
            replace(value, place)
    node.resize_outputs(len(kept))


def _best(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: ir.Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if value.type is None:  # inference gave up, and most values are floats
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    return ir.serde.serialize_value(value).type
