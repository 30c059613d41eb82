"""From the graph that computes the loss to a checked bundle: the portable graph, and what derives from it."""

from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from fedort.engine.runtime import has_training
from fedort.preparation.artifacts import GraphWriter, save_training_artifacts
from fedort.preparation.checks.derived import Comparison
from fedort.preparation.checks.gradient import check_gradients, sample_batches
from fedort.preparation.forms import forms_of
from fedort.preparation.gradient_graph import differentiate
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.trace import forget
from fedort.store.bundle import EVAL_GRAPH, PORTABLE_GRAPH, Bundle, Index, form_file


def write_graphs(
    training: ir.Model, evaluation: ir.Model, index: Index, folder: Path, writer: GraphWriter
) -> Index:
    """Differentiate, check and write the two models, whose parameters are inputs. Returns the next index."""
    forms = forms_of(training, index.manifest)
    loss_graph = writer.proto(training, training.graph.outputs[:1])
    steps = differentiate(training.graph, index.manifest)
    writer.save(training, PORTABLE_GRAPH)
    writer.save(evaluation, EVAL_GRAPH)

    batches = sample_batches(Bundle(folder, index), training.graph.inputs)
    checked = check_gradients(Bundle(folder, index), loss_graph, steps, batches)
    index, comparison = checked.bundle.index, Comparison(checked, batches)
    del steps
    forget(training.graph)  # the samples of all its values, which for a deep model are many
    evaluations, engines = forms and forms_of(evaluation, index.manifest), ["portable", "training"]
    for form, rewritten in forms.items():
        differentiate(rewritten.model.graph, index.manifest)
        models = {form_file(form, PORTABLE_GRAPH): rewritten.model}
        models |= {form_file(form, EVAL_GRAPH): evaluations[form].model} if form in evaluations else {}
        for name, model in models.items():
            writer.save(model, name)
        trial = Bundle(folder, replace(index, files=dict.fromkeys(models, "")))
        if any(comparison.fault(trial, engine) for engine in engines[: 1 + has_training()]):
            for name in models:
                (folder / name).unlink()
        else:
            index = replace(index, rewrites=index.rewrites | rewritten.log)

    if has_training() and not (folder / form_file("cpu", PORTABLE_GRAPH)).exists():
        index = _for_training_engine(comparison, Bundle(folder, index))
    save_training_artifacts(Bundle(folder, index))
    return index


def _for_training_engine(comparison: Comparison, bundle: Bundle) -> Index:
    """An index with which that engine gets the portable graph right, with ORT's optimizer if it can."""
    for index in bundle.index, replace(bundle.index, optimize=False):
        if not (fault := comparison.fault(Bundle(bundle.folder, index), "training")):
            return index
    raise Refusal(
        f"on the training engine, {fault}. Prepare it with stock onnxruntime, for the portable engine"
    )
