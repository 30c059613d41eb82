"""The user's own graph, edited only as far as the export needs: it is what trained weights go back into."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.graph.structure import cloned
from fedort.preparation.builtin import builtin_model
from fedort.preparation.loading import load_model
from fedort.preparation.lowering import Log
from fedort.preparation.passes.early_opsets import leave_early_opsets
from fedort.preparation.passes.functions import inline_functions
from fedort.preparation.passes.masked_rows import mask_with_infinity
from fedort.preparation.passes.modes import to_inference_form
from fedort.preparation.passes.opset import check_opset
from fedort.preparation.weights import merged
from fedort.preparation.weights.head import new_head
from fedort.preparation.weights.linear_models import spell_out_linear_models


@dataclass(frozen=True)
class Template:
    """The user's graph as the export needs it, and a copy for the pipeline to rewrite."""

    model: ir.Model  # in inference form
    working_copy: ir.Model  # without local functions, and remembering which nodes were in training mode
    external_data: dict[str, str]
    separated: dict[str, str]  # initializers that the exporter had merged, each with its source
    head: list[str]


def make_template(settings: ModelSettings, seed: int, log: Log) -> Template:
    model, external = (
        load_model(Path(settings.path)) if settings.path else (builtin_model(settings, seed), {})
    )
    check_opset(model)
    log["brought to opset 7, in the export too"] += leave_early_opsets(model)
    graph, opset = model.graph, model.opset_imports[""]
    if settings.head:
        inline_functions(model)  # the last layer may be inside one
    log["initializers moved out of branches and loops"] += merged.hoist_initializers(graph)
    log["Constant nodes as initializers"] += merged.lift_constants(graph)
    log["linear models given initializers"] += spell_out_linear_models(graph)
    separated = merged.separate_identities(graph)
    log["merged weights separated"] += len(separated) + merged.separate_statistics(graph)
    log["copies for each example merged"] += merged.merge_example_copies(graph)
    log["fully masked rows of attention give zeros, as in PyTorch"] += mask_with_infinity(graph)
    head = new_head(model, settings.head, seed) if settings.head else []
    if model.ir_version < 4:  # which wants every initializer among the inputs
        graph.inputs.extend([value for value in graph.initializers.values() if not value.is_graph_input()])

    working_copy = cloned(model)
    log["local functions inlined"] += inline_functions(working_copy)
    to_inference_form(list(working_copy.graph.all_nodes()), opset)
    for body in (graph, *(function.graph for function in model.functions.values())):
        to_inference_form(list(body.all_nodes()), opset)
    return Template(model, working_copy, external, separated, head)
