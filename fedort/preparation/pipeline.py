"""From an ONNX file to a bundle, step by step. It runs in a child process, since ORT can crash."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir
import safetensors.numpy
from msgspec.structs import replace

from fedort.config import validation
from fedort.config.settings import Loss, ModelSettings
from fedort.core.errors import InputError, listing
from fedort.engine.runtime import ort
from fedort.graph.nodes import describe
from fedort.graph.serialization import is_large
from fedort.graph.structure import cloned, data_inputs, keeping, prune
from fedort.preparation import lowering
from fedort.preparation.artifacts import GraphWriter
from fedort.preparation.bundling import write_graphs
from fedort.preparation.checks.additivity import couples_examples
from fedort.preparation.checks.forward import check_forward
from fedort.preparation.gradient_graph import add_outputs, expose
from fedort.preparation.guesses import subject
from fedort.preparation.identity import portable_settings
from fedort.preparation.inputs import holds_numbers, read_inputs
from fedort.preparation.loss_graphs import load_loss_graph
from fedort.preparation.objective import Objective
from fedort.preparation.outputs import choose_outputs, exposed_values
from fedort.preparation.parameters import Parameters
from fedort.preparation.passes.batch import WAY_OUT
from fedort.preparation.passes.modes import choose_batch_norm, needs_two_examples, use_batch_statistics
from fedort.preparation.passes.noise_off import random_nodes, switch_off_noise
from fedort.preparation.passes.per_example import LOOPED_SIZES
from fedort.preparation.passes.precision import use_float32
from fedort.preparation.passes.randomness import SeededRandomness
from fedort.preparation.pins import apply_pins, empty_caches, read_pins
from fedort.preparation.refusal import Refusal
from fedort.preparation.sizes import NoSizeFits
from fedort.preparation.template import make_template
from fedort.preparation.tracing.trace import announce
from fedort.preparation.weights.narrowing import Narrower
from fedort.preparation.weights.roles import take_inventory
from fedort.store import bundle as files
from fedort.store.bundle import Bundle, Index
from fedort.store.pins import record_pins


def main(table: Mapping[str, Any], seed: int, folder: str) -> None:
    """What the child process calls."""
    build(validation.convert(table, ModelSettings), seed, Path(folder))


def build(settings: ModelSettings, seed: int, folder: Path) -> Bundle:
    """Fill an empty folder, or raise an InputError that says why the model cannot be trained."""
    note = ""
    try:
        announce("reading the model")
        pipeline = _lowered(settings, seed)
        if pipeline.is_looped:
            note = f". The model runs as a loop over examples, since its batch size is fixed. {WAY_OUT}"
        pipeline.add_loss()
        return pipeline.write(folder)
    except Refusal as refusal:
        raise InputError(f"{settings.path or settings.name}: {refusal}{note}") from None


def _lowered(settings: ModelSettings, seed: int, without_cache: bool = False) -> "_Pipeline":
    """A pipeline that has lowered the model: as it is, with an empty cache, or an example at a time."""
    pipeline = _Pipeline(settings, seed, without_cache)
    try:
        return pipeline.lower(looped=False)
    except Refusal as refusal:
        if isinstance(refusal, NoSizeFits) and pipeline.caches:
            return _lowered(settings, seed, without_cache=True)
        if pipeline.inputs.fixed_batch not in LOOPED_SIZES:
            raise
        try:
            return _Pipeline(settings, seed, without_cache).lower(looped=True)
        except Refusal as second:
            raise second if pipeline.inputs.fixed_batch == 1 else refusal from None


class _Pipeline:
    """One attempt to prepare a model. Call `lower`, `add_loss` and `write` in that order."""

    def __init__(self, settings: ModelSettings, seed: int, without_cache: bool = False) -> None:
        """Read the model and the loss, pin inputs, and drop the outputs that the loss does not read."""
        self.settings = settings
        self.log: lowering.Log = Counter()
        self.notes: list[str] = []
        self.template = make_template(settings, seed, self.log)
        self.model, self.graph = self.template.working_copy, self.template.working_copy.graph

        terms = settings.loss or (Loss(),)
        self.loss_graphs = {t.kind: load_loss_graph(Path(t.kind), self.log) for t in terms if t.is_graph}
        self.losses, self.outputs = choose_outputs(self.graph, terms, self.loss_graphs, settings.class_axis)
        self.outputs |= exposed_values(self.graph, settings.expose or ())
        self.original = keeping(self.model, list(self.outputs.values()))
        self._require_head(terms)

        self.log["tensors converted to float32"] += use_float32(self.model)
        self.inventory = take_inventory(self.model)
        self.parameters = Parameters(self.inventory, settings, seed, self.template)
        self._drop_unread_text()
        self._read_inputs(without_cache)
        values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)
        self.graph.outputs[:] = [values[tensor] for tensor in self.outputs.values()]
        prune(self.graph)

    def _require_head(self, terms: Sequence[Loss]) -> None:
        """Refuse a loss on an inner tensor that bypasses the new head, which would stay untrained."""
        outputs = [value.name for value in self.graph.outputs]
        inner = [term.output for term in terms if term.output not in (None, *outputs)]
        head, read = set(self.template.head), self.original.graph.initializers
        if head and inner and not any(read[name].uses() for name in head & read.keys()):
            raise Refusal(
                f"model.loss: {inner[0]} does not come from the new head, which would not train; "
                f"let the loss's output name one of the model's: {listing(outputs)}"
            )

    def _drop_unread_text(self) -> None:
        """Remove inputs that hold no numbers, such as a row's id, if the loss does not read them."""
        unread = {v.name for v in self.original.graph.inputs if not holds_numbers(v) and not v.uses()}
        for graph in (self.graph, self.original.graph):
            graph.inputs[:] = [value for value in graph.inputs if value.name not in unread]

    def _read_inputs(self, without_cache: bool) -> None:
        given, values = self.settings.inputs or {}, data_inputs(self.graph)
        guessed = empty_caches(values) if without_cache else {}
        pins = {pin.name: pin for pin in read_pins(values, guessed | given)}
        fed = [value for value in values if value.name not in pins]
        self.inputs, self.caches = read_inputs(fed, self.settings.input_shape, given), empty_caches(fed)
        for model in (self.model, self.original):
            apply_pins(model.graph, list(pins.values()))
        record_pins(self.template.model.metadata_props, list(pins.values()))
        if guessed:
            self.notes.append(
                f"{subject(list(guessed))} pinned to an empty cache, and not read from the data; "
                "model.input_shape overrides that"
            )

    def lower(self, looped: bool) -> Self:
        """Rewrite the graph into a form that has a gradient, and check that it still computes the same."""
        lowering.make_runnable(self.model, self.log)
        weights = self.parameters.indivisible
        self.sizes = lowering.make_traceable(self.graph, self.inputs, weights, self.log, looped)
        self.varying = self.parameters.choose(self.graph)
        lowering.make_differentiable(self.graph, self.varying, self.log)
        self.verdict = check_forward(self.original, self.model, self.inputs, self.sizes[-1], self.varying)
        if self.verdict.mixes_examples:
            self.notes.append(
                "an example's output depends on the others in its batch. If the inputs' first axis is time, "
                "export the model with the batch first"
            )
        self.is_looped = looped
        if looped:
            self.notes.append(f"the model runs an example at a time, which is slow. {WAY_OUT}")
        return self

    def add_loss(self) -> None:
        self.fields = {field.name: field for field in self.inputs.fields}
        outputs = dict(zip(self.outputs, self.graph.outputs, strict=True))
        objective = Objective(self.graph, outputs, self.inventory, self.fields, self.sizes)
        objective.attach(self.losses, self.loss_graphs)
        self.prediction = objective.prediction
        self.exposed = expose(self.graph, {name: outputs[name] for name in self.settings.expose or ()})
        self.log.update(f"the loss reads the logits behind the final {x}" for x in objective.looked_through)
        prune(self.graph)
        lowering.unfold(self.graph, self.log)  # a loss graph may need the same passes
        lowering.make_differentiable(self.graph, self.varying, self.log)

    def write(self, folder: Path) -> Bundle:
        """Make the transfer-learning edits, write the graphs, and check the gradients."""
        model, graph, parameters, log = self.model, self.graph, self.parameters, self.log
        parameters.edit(graph)
        norms = choose_batch_norm(graph, self.settings.batch_norm)
        manifest, vector = parameters.settle(graph, norms, self.exposed)
        unseeded, noise = cloned(model), SeededRandomness(graph)
        lowering.apply([noise.seed_operators], graph, log)
        evaluation, loss_outputs = (
            self._for_evaluation(unseeded),
            1 + len(files.EVAL_OUTPUTS) + bool(self.prediction),
        )
        del evaluation.graph.outputs[loss_outputs:]

        del graph.outputs[1:loss_outputs]
        lowering.apply([noise.switch_on_dropout], graph, log)
        log["BatchNorm on batch statistics"] += len(norms)
        if narrow := [describe(node) for node in norms if needs_two_examples(node)]:
            self.notes.append(
                f"{listing(narrow, 1)} cannot train on one example, so an epoch's last batch of one is "
                'filled up from the batch before; model.batch_norm = "frozen" overrides that'
            )
        moving = {p.name for p in manifest.parameters if p.role == "statistic"}
        add_outputs(
            graph,
            files.NEXT_VALUE,
            {s: v for s, v in use_batch_statistics(norms).items() if s.name in moving},
        )
        prune(graph)

        (folder / files.TENSORS).write_bytes(safetensors.numpy.save({"weights": vector} | parameters.stored))
        index = Index(
            manifest=manifest,
            signature=tuple(self.fields.values()),
            settings=portable_settings(self.settings),
            external_data=self.template.external_data,
            recipes=tuple(parameters.recipes),
            tensors=parameters.tensors,
            rewrites=dict(+log),
            guesses=(*parameters.guesses(), *self.notes),
            optimize=self.verdict.optimize,
            sample_sizes=tuple(self.sizes),
            runtime=ort.__version__,
            smallest_batch=2 if narrow else 1,
            prediction=self.prediction,
        )
        if self.loss_graphs or any(loss.function or loss.kind in ("cox", "dice") for loss in self.losses):
            index = replace(index, couples_examples=couples_examples(unseeded, Bundle(folder, index)))
        writer = GraphWriter(folder, self._narrower())
        index = write_graphs(model, evaluation, index, folder, writer)
        narrowed, lora = writer.save_template(self.template.model), self.settings.lora
        version = files.FORMAT if narrowed or (lora and lora.freeze_a) else 1
        return Bundle.seal(folder, replace(index, narrowed=narrowed, format=version))

    def _narrower(self) -> Narrower | None:
        if (kind := self.settings.frozen_dtype) in (None, "float32"):
            return None
        originals = self.template.model.graph.initializers
        frozen = (
            e for e in self.inventory.values() if e.role in ("frozen", "adapted") and e.name in originals
        )
        if not (names := {entry.name for entry in frozen if entry.array.ndim > 1}):
            raise Refusal(
                "model.frozen_dtype: no matrix or kernel is frozen; see model.lora and model.freeze"
            )
        return Narrower(str(kind), names, just_in_time=is_large(self.graph))

    def _for_evaluation(self, unseeded: ir.Model) -> ir.Model:
        """The model to evaluate with. The export gets the same treatment of its random operators."""
        if self.settings.random == "training":
            for model in (unseeded, self.template.model):
                switch_off_noise(model)
            return unseeded
        if self.settings.random is None and (nodes := random_nodes(self.template.model)):
            self.notes.append(
                f"{subject([describe(node) for node in nodes])} random in evaluation and in the export too; "
                'model.random = "training" switches that off there'
            )
        return cloned(self.model)
