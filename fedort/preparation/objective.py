"""Attach the loss to the model: built-in terms, the user's own graphs, and their weighted sum."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from fedort.algorithms.tracing.formula import trace_formula
from fedort.config.settings import Loss
from fedort.config.user_code import portable, resolve
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing, shape_text
from fedort.core.signature import Field, Prediction
from fedort.data.samples import Sizes, sample
from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, describe
from fedort.graph.structure import inline
from fedort.preparation.inputs import field_of
from fedort.preparation.loss_graphs import SCORED_BY
from fedort.preparation.losses import Term, builtin_term
from fedort.preparation.outputs import batch_first
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.shapes import count_of, join
from fedort.preparation.tracing.trace import Trace, assume, dtype, is_float, seen_sizes, shapes, trace
from fedort.preparation.weights.roles import Inventory
from fedort.store.bundle import EVAL_OUTPUTS, IN_THE_LOSS, LOSS, SCORES


@dataclass
class Objective:
    """Builds the loss at the end of the model's graph, and adds an input for each target."""

    graph: ir.Graph
    outputs: Mapping[str, Value]
    inventory: Inventory
    fields: dict[str, Field]  # the model's inputs, which the targets join
    sizes: Sequence[Sizes]
    looked_through: list[str] = field(default_factory=list)
    prediction: Prediction | None = None

    def attach(self, losses: Sequence[Loss], loss_graphs: Mapping[str, ir.Graph]) -> None:
        """Make the graph's outputs the loss, followed by the sums that evaluation adds up, and any scores."""
        with building(self.graph, IN_THE_LOSS):
            terms = [
                self._graph_term(loss, loss_graphs[loss.kind]) if loss.is_graph else self._term(loss)
                for loss in losses
            ]
            totals = [
                term.total if loss.weight == 1 else term.total * loss.weight
                for loss, term in zip(losses, terms, strict=True)
            ]
            # A batch whose labels are all ignored has a count of zero, and adds nothing.
            means = [total / op.Max(term.count, 1e-30) for total, term in zip(totals, terms, strict=True)]
            main = min(terms, key=lambda term: (term.correct is None, term.prediction is None))
            classifier = (0.0, 0.0) if main.correct is None else (main.correct, main.labels)
            self.prediction, scores = main.prediction, [main.compared[0]] * bool(main.prediction)
            stacks = [join(*(op.Reshape(x, [1]) for x in xs)) for xs in (totals, [t.count for t in terms])]
            results = [op.Identity(x) for x in (op.Sum(*means), *stacks, *classifier, *scores)]
        self.graph.outputs[:] = results
        for value, name in zip(results, (LOSS, *EVAL_OUTPUTS, SCORES), strict=False):
            value.name, value.dtype = name, ir.DataType.FLOAT

    def _term(self, loss: Loss) -> Term:
        assert loss.output is not None
        if not is_float(self.outputs[loss.output]):
            raise Refusal(f"model.loss: {loss.output} is not a float tensor; name one that comes before it")
        output = batch_first(self.outputs[loss.output], loss.output, self.graph.inputs[0])
        term = builtin_term(loss, output, loss.output, lambda wanted: self._feed(wanted, output, loss))
        self.looked_through += filter(None, [term.looked_through])
        if loss.function is None:
            return term
        formula = trace_formula(
            resolve(loss.function, "model.loss"), *(trace(x).samples for x in term.compared)
        )
        with building(None, f"{IN_THE_LOSS} {portable(loss.function)}"):
            (mean,) = inline(ir.serde.deserialize_graph(formula.graph), term.compared)
        examples = count_of(self.graph.inputs[0], [0])
        return dataclasses.replace(term, total=mean * examples, count=examples)

    def _graph_term(self, loss: Loss, body: ir.Graph) -> Term:
        """The term that a user's loss graph gives.

        Its inputs bind by name: to an output, else to a weight, else to an array of the data.
        """
        bound = []
        for value in body.inputs:
            name = str(value.name)
            if name in self.outputs or name in self.inventory:
                bound.append(self.outputs[name] if name in self.outputs else self.inventory[name].value)
            elif name in self.fields:
                bound.append(self._input(name))
            else:
                bound.append(self._feed(*self._field_for(value, loss), loss))
        if not any(value.name in self.outputs or value.name in self.inventory for value in body.inputs):
            names = listing(value.name for value in body.inputs)
            raise InputError(
                f"{loss.kind}: none of its inputs ({names}) is named like an output or a weight of the model"
            )
        for node in body:
            node.meta["origin"] = f"{describe(node)} of {loss.kind}"
        results = inline(body, bound)
        if (
            len(results) != 1
            or any(s.size != 1 for s in trace(results[0]).samples)
            or dtype(results[0]).kind != "f"
        ):
            found = listing(shape_text(shapes(result)[0]) for result in results)
            raise InputError(
                f"{loss.kind}: a loss graph has one output, a float scalar, and this one gives {found}"
            )
        examples = count_of(self.graph.inputs[0], [0])
        return Term(op.Reshape(results[0], np.zeros(0, np.int64)) * examples, examples)

    def _field_for(self, value: Value, loss: Loss) -> tuple[Field, Value]:
        """A loss graph's own array, and the output from which to take any sizes that it leaves open."""
        output = next(iter(self.outputs.values()), self.graph.inputs[0])
        wanted = field_of(value, target=True)
        if (classes := value.meta.get(SCORED_BY)) is not None and classes[0] in self.outputs:
            output = self.outputs[classes[0]]
            wanted = replace(wanted, low=0, high=shapes(output)[0][1] - 1, ignored=classes[1])
        if len(wanted.shape) == len(sizes := seen_sizes(output)[1:]):
            wanted = replace(
                wanted, shape=tuple(own or other for own, other in zip(wanted.shape, sizes, strict=True))
            )
        return wanted, output

    def _input(self, name: str) -> Value:
        return next(value for value in self.graph.inputs if value.name == name)

    def _feed(self, wanted: Field, output: Value, loss: Loss) -> Value:
        """The graph input for a target. A model input may be its own target, as in an autoencoder."""
        if existing := self.fields.get(wanted.name):
            if (existing.dtype, existing.shape) != (wanted.dtype, wanted.shape):
                raise Refusal(
                    f"model.loss: {loss.kind} needs array {wanted.name} as {wanted.dtype} "
                    f"{shape_text(wanted.shape)}, and it is already {existing.dtype} "
                    f"{shape_text(existing.shape)}; give the term a target of its own"
                )
            if wanted.high is not None and (existing.high is None or wanted.high < existing.high):
                self.fields[wanted.name] = replace(
                    existing, low=wanted.low, high=wanted.high, ignored=wanted.ignored
                )
            return self._input(wanted.name)
        for node in self.graph:  # the name is the data's now
            for value in node.outputs:
                value.name = f"fedort/{value.name}" if value.name == wanted.name else value.name
        value = ir.val(wanted.name, ir.DataType.from_numpy(np.dtype(wanted.dtype)))
        samples = [_target_sample(wanted, output, at, sizes) for at, sizes in enumerate(self.sizes)]
        assume(value, Trace(samples, from_data=True, elastic=trace(output).elastic))
        self.fields[wanted.name] = wanted
        self.graph.inputs.append(value)
        return value


def _target_sample(target: Field, output: Value, at: int, sizes: Sizes) -> Array:
    """Made-up values for a target, whose free axes take their sizes from the output's, in order."""
    seen = shapes(output)[at % len(shapes(output))]
    free = (size for size, fixed in zip(seen[1:], seen_sizes(output)[1:], strict=True) if fixed is None)
    shape = tuple(size or next(free, None) for size in target.shape)
    return sample(replace(target, shape=shape), sizes, np.random.default_rng(at))
