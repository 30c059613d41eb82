"""From the graph that computes the loss to a checked bundle: the portable graph, and what derives from it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from fedort.engine.runtime import has_training
from fedort.graph.structure import cloned
from fedort.preparation import lowering
from fedort.preparation.artifacts import GraphWriter, finished, save_training_artifacts
from fedort.preparation.checks.derived import Comparison
from fedort.preparation.checks.gradient import check_gradients, sample_batches
from fedort.preparation.gradient_graph import differentiate
from fedort.preparation.refusal import Refusal
from fedort.store.bundle import CPU_FORMS, EVAL_GRAPH, PORTABLE_GRAPH, Bundle, Index


def write_graphs(training: ir.Model, evaluation: ir.Model, index: Index, folder: Path) -> Index:
    """Differentiate, check and write the two models, whose parameters are inputs. Returns the next index."""
    writer, rewrites = GraphWriter(folder), Counter[str]()
    cpu_training = for_cpu(training, index, rewrites)
    loss_graph = finished(training, training.graph.outputs[:1]).SerializeToString()
    steps = differentiate(training.graph, index.manifest)
    writer.save(training, PORTABLE_GRAPH)
    writer.save(evaluation, EVAL_GRAPH)

    batches = sample_batches(Bundle(folder, index), training.graph.inputs)
    index = replace(index, optimize=check_gradients(Bundle(folder, index), loss_graph, steps, batches))
    comparison = Comparison(Bundle(folder, index), batches)
    if rewrites.total():
        differentiate(cpu_training.graph, index.manifest)
        writer.save(cpu_training, CPU_FORMS[PORTABLE_GRAPH])
        writer.save(for_cpu(evaluation, index, Counter()), CPU_FORMS[EVAL_GRAPH])

    for candidate in _candidates(index, dict(+rewrites)):
        engines = ["portable"] * (candidate != index) + ["training"] * has_training()
        faults = (comparison.fault(Bundle(folder, candidate), engine) for engine in engines)
        if not (fault := next(filter(None, faults), None)):
            for name in set(CPU_FORMS.values()) - candidate.files.keys():
                (folder / name).unlink(missing_ok=True)
            save_training_artifacts(Bundle(folder, candidate))
            return candidate
    raise Refusal(
        f"on the training engine, {fault}. Prepare it with stock onnxruntime, for the portable engine"
    )


def for_cpu(model: ir.Model, index: Index, log: lowering.Log) -> ir.Model:
    """A copy with the rewrites that make training quicker on a CPU, and slower on a GPU."""
    copy, names = cloned(model), {weight.name for weight in index.manifest.trainable}
    weights = [value for value in copy.graph.inputs if value.name in names]
    lowering.rewrite_gradient_path(lowering.FOR_CPU, copy.graph, weights, log)
    return copy


def _candidates(index: Index, rewrites: dict[str, int]) -> Iterator[Index]:
    """An index for each way to run the model, the quickest first."""
    if rewrites:
        yield replace(index, files=dict.fromkeys(CPU_FORMS.values(), ""), rewrites=index.rewrites | rewrites)
    yield index
    yield replace(index, optimize=False)
