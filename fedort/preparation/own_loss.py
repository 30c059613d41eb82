"""Makes the gradient graph for an algorithm's own loss, from a bundle's portable graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fedort.algorithms.tracing.model import GIVEN
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.dataset import Dataset
from fedort.data.samples import sample
from fedort.graph.builder import Value, op
from fedort.graph.nodes import FLOAT, avoid_names, building
from fedort.graph.structure import inline, prune
from fedort.preparation import lowering
from fedort.preparation.artifacts import GraphWriter
from fedort.preparation.checks.derived import Comparison
from fedort.preparation.checks.gradient import check_gradients, sample_batches
from fedort.preparation.forms import forms_of
from fedort.preparation.gradient_graph import differentiate
from fedort.preparation.loading import load_model
from fedort.preparation.parts import LOSS_FILE, PART_FILE
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.trace import Trace, assume, trace
from fedort.rounds.program import OWN_LOSS, Part
from fedort.store import bundle as files
from fedort.store.bundle import LOSS, PORTABLE_GRAPH, Bundle, form_file

SampleShapes = Mapping[
    str, Sequence[Sequence[int]]
]  # of the samples of a batch's arrays, and of the given values


def main(bundle_folder: str, scratch: str, shapes: SampleShapes, place: str) -> None:
    """Read the loss from the folder `scratch`, and leave its part there."""
    bundle, folder = Bundle.open(Path(bundle_folder)), Path(scratch)
    bundle.check_engine("portable")
    try:
        writer = GraphWriter.sharing(bundle, folder)
        model = _with_loss(bundle, ir.load(folder / LOSS_FILE).graph, shapes, place)
        part = _checked_part(model, writer, Bundle(folder, replace(bundle.index, files={})))
    except Refusal as refusal:
        raise InputError(f"{place}: {refusal}") from None
    (folder / PART_FILE).write_bytes(msgspec.msgpack.encode(part))


def _with_loss(bundle: Bundle, body: ir.Graph, shapes: SampleShapes, place: str) -> ir.Model:
    """The bundle's forward pass, ending in this loss."""
    model, _ = load_model(bundle.folder / PORTABLE_GRAPH)
    graph = model.graph
    avoid_names(graph)
    for node in graph.all_nodes():
        node.meta["origin"] = node.doc_string
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.inputs.extend(ir.val(v.name, v.dtype) for v in body.inputs if str(v.name).startswith(GIVEN))
    _feed_samples(graph, bundle, shapes)
    values |= {str(value.name): value for value in graph.inputs}
    values[LOSS].name = OWN_LOSS
    with building(graph, place):
        loss = op.Identity(*inline(body, [values[str(value.name)] for value in body.inputs]))
    loss.name, loss.dtype = LOSS, FLOAT
    statistics = [value for value in graph.outputs if str(value.name).startswith(files.NEXT_VALUE)]
    graph.outputs[:] = [loss, values[LOSS], *statistics]
    prune(graph)
    trace(loss)
    lowering.make_differentiable(graph, [values[p.name] for p in bundle.manifest.trainable], Counter())
    return model


def _feed_samples(graph: ir.Graph, bundle: Bundle, shapes: SampleShapes) -> None:
    random, weights = np.random.default_rng(0), bundle.manifest.split(bundle.initial_weights())
    fields = {field.name: field for field in bundle.signature}

    def made_up(value: Value, shape: Sequence[int]) -> Array:
        if field := fields.get(value.name):
            return sample(replace(field, shape=tuple(shape[1:])), (shape[0], 0), random)
        return np.array(random.uniform(0.05, 0.95, shape)).astype(value.dtype.numpy())  # an index is then 0

    is_elastic = any(None in field.shape for field in bundle.signature)
    for value in graph.inputs:
        if value.name in weights:
            assume(value, Trace([weights[value.name]]))
        else:
            samples = [made_up(value, shape) for shape in shapes.get(str(value.name), [(2,)])]  # else the key
            assume(value, Trace(samples, from_data=True, elastic=is_elastic and len(samples) > 1))


def _checked_part(model: ir.Model, writer: GraphWriter, trial: Bundle) -> Part:
    """Differentiate and check the model, in a folder that stands in for a bundle."""
    graph, forms = model.graph, forms_of(model, trial.manifest)
    loss_graph = writer.proto(model, graph.outputs[:1])
    steps = differentiate(graph, trial.manifest)
    writer.save(model, PORTABLE_GRAPH)

    batches = [_with_given(batch, graph) for batch in sample_batches(trial, graph.inputs)]
    module, checked = check_gradients(trial, loss_graph, steps, batches), dict[str, bytes]()
    index, comparison = module.bundle.index, Comparison(module, batches, evaluates=False)
    for form, rewritten in forms.items():
        differentiate(rewritten.model.graph, trial.manifest)
        writer.save(rewritten.model, name := form_file(form, PORTABLE_GRAPH))
        if not comparison.fault(Bundle(trial.folder, replace(index, files={name: ""})), "portable"):
            checked[form] = (trial.folder / name).read_bytes()
    return Part((trial.folder / PORTABLE_GRAPH).read_bytes(), checked, index.optimize)


def _with_given(batch: Dataset, graph: ir.Graph) -> Dataset:
    """The batch with the samples of the given values that go with its size."""
    at = [len(array) for array in trace(graph.inputs[0]).samples].index(len(batch))
    given = {str(v.name): trace(v).samples for v in graph.inputs if str(v.name).startswith(GIVEN)}
    return Dataset({**batch.arrays, **{name: s[at % len(s)] for name, s in given.items()}}, batch.source)
