"""From an ONNX file to a bundle, step by step. It runs in a child process, since ORT can crash."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir
import safetensors.numpy
from msgspec.structs import replace

from fedort.core.errors import InputError
from fedort.core.settings import Loss, ModelSettings
from fedort.preparation import artifacts, lowering, require_preparing
from fedort.preparation.checks.forward import check_forward
from fedort.preparation.checks.gradient import check_gradients, sample_batches
from fedort.preparation.checks.portable import check_portable
from fedort.preparation.graph.serialization import to_proto
from fedort.preparation.graph.structure import Refusal, keeping, prune
from fedort.preparation.graph.trace import announce
from fedort.preparation.identity import portable_settings
from fedort.preparation.inputs import read_inputs
from fedort.preparation.loss_graphs import load_loss_graph
from fedort.preparation.objective import Objective
from fedort.preparation.outputs import resolved, usable_outputs
from fedort.preparation.parameters import Parameters
from fedort.preparation.passes.batch import WAY_OUT
from fedort.preparation.passes.modes import choose_batch_norm
from fedort.preparation.passes.precision import use_float32
from fedort.preparation.passes.randomness import Noise
from fedort.preparation.portable_graph import make_portable
from fedort.preparation.template import make_template
from fedort.preparation.training_graph import differentiate
from fedort.preparation.weights.roles import take_inventory
from fedort.store import bundle as files
from fedort.store.bundle import Bundle, Index


def build(settings: ModelSettings, seed: int, folder: Path) -> Bundle:
    """Fill an empty folder, or raise an InputError that says why the model cannot be trained."""
    require_preparing()
    note = ""
    try:
        announce("reading the model")
        pipeline = _Pipeline(settings, seed)
        try:
            pipeline.lower(looped=False)
        except Refusal:
            if pipeline.inputs.fixed_batch != 1:
                raise
            pipeline = _Pipeline(settings, seed)
            pipeline.lower(looped=True)
            note = f". The model runs as a loop over examples, since its batch is fixed at 1. {WAY_OUT}"
        pipeline.add_loss()
        return pipeline.write(folder)
    except Refusal as refusal:
        raise InputError(f"{settings.path or settings.name}: {refusal}{note}") from None


class _Pipeline:
    def __init__(self, settings: ModelSettings, seed: int) -> None:
        """Read the model and the loss, and drop the outputs that the loss does not read."""
        self.settings = settings
        self.log: lowering.Log = Counter()
        self.template = make_template(settings, seed, self.log)
        self.model, self.graph = self.template.working_copy, self.template.working_copy.graph

        usable = usable_outputs(self.graph)
        self.losses = [resolved(loss, settings, list(usable)) for loss in settings.loss or (Loss(),)]
        self.loss_graphs = {
            t.kind: load_loss_graph(Path(t.kind), self.log) for t in self.losses if t.is_graph
        }
        read = {term.output for term in self.losses}
        read |= {value.name for body in self.loss_graphs.values() for value in body.inputs}
        self.outputs = {name: tensor for name, tensor in usable.items() if name in read} or usable
        self.original = keeping(self.model, list(self.outputs.values()))

        self.log["tensors converted to float32"] += use_float32(self.model)
        self.inventory = take_inventory(self.model)
        self.parameters = Parameters(self.inventory, settings, seed, self.template)
        self.inputs = read_inputs(self.graph, settings.input_shape)
        values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)
        self.graph.outputs[:] = [values[tensor] for tensor in self.outputs.values()]
        prune(self.graph)

    def lower(self, looped: bool) -> None:
        """Rewrite the graph into a form that has a gradient, and check that it still computes the same."""
        lowering.make_runnable(self.model, self.log)
        weights = {entry.value for entry in self.inventory.values() if entry.role == "weight"}
        self.sizes = lowering.make_traceable(self.graph, self.inputs, weights, self.log, looped)
        self.varying = self.parameters.choose(self.graph)
        lowering.make_differentiable(self.graph, self.varying, self.log)
        self.optimize = check_forward(self.original, self.model, self.inputs, self.sizes[-1])

    def add_loss(self) -> None:
        self.fields = {field.name: field for field in self.inputs.fields}
        outputs = dict(zip(self.outputs, self.graph.outputs, strict=True))
        objective = Objective(self.graph, outputs, self.inventory, self.fields, self.sizes)
        objective.attach(self.losses, self.loss_graphs)
        self.log.update(f"the loss reads the logits behind the final {x}" for x in objective.looked_through)
        prune(self.graph)
        lowering.unfold(self.graph, self.log)  # a loss graph may need the same passes
        lowering.make_differentiable(self.graph, self.varying, self.log)

    def write(self, folder: Path) -> Bundle:
        """Make the transfer-learning edits, write the graphs, and check the gradients."""
        model, graph, parameters, log = self.model, self.graph, self.parameters, self.log
        parameters.edit(graph)
        noise = Noise(graph)
        lowering.apply([noise.seed_operators], graph, log)
        norms = choose_batch_norm(graph, self.settings.batch_norm)
        manifest, vector = parameters.settle(graph, norms)
        constants = artifacts.ConstantsFile(folder)
        constants.save(artifacts.finished(model, graph.outputs), files.EVAL_GRAPH)

        del graph.outputs[1:]
        lowering.apply([noise.switch_on_dropout], graph, log)
        log["BatchNorm on batch statistics"] += len(norms)
        halves = differentiate(model, manifest, norms)
        constants.save(artifacts.finished(model, graph.outputs), files.TRAINING_GRAPH)

        artifacts.save_checkpoint(manifest, folder / files.CHECKPOINT)
        artifacts.save_optimizer(folder / files.OPTIMIZER_GRAPH)
        (folder / files.TENSORS).write_bytes(
            safetensors.numpy.save({"weights": vector} | parameters.free_places)
        )
        (folder / files.TEMPLATE).write_bytes(to_proto(self.template.model).SerializeToString())
        index = Index(
            manifest=manifest,
            signature=tuple(self.fields.values()),
            settings=portable_settings(self.settings),
            external_data=self.template.external_data,
            recipes=tuple(parameters.recipes),
            tensors=parameters.tensors,
            rewrites=dict(+log),
            guesses=tuple(parameters.guesses()),
            optimize=self.optimize,
        )
        batches = sample_batches(Bundle(folder, index), graph.inputs)
        index = replace(index, optimize=check_gradients(Bundle(folder, index), halves, batches))
        try:
            make_portable(model)
            constants.save(artifacts.finished(model, graph.outputs), files.PORTABLE_GRAPH)
            check_portable(Bundle(folder, index), batches)
        except Refusal as refusal:  # the training engine can still have it
            (folder / files.PORTABLE_GRAPH).unlink(missing_ok=True)
            index = replace(index, not_portable=str(refusal))
        return Bundle.seal(folder, index)
