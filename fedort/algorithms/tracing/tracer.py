"""Turns an algorithm into a program: traces its three methods, and works out its variables."""

import builtins
import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import onnx

from fedort.algorithms.algorithm import Algorithm, is_built_in
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.errors import TraceError, blaming
from fedort.algorithms.tracing.method import TracedMethod, Tracing
from fedort.algorithms.tracing.model import TracedLoss, Values
from fedort.algorithms.tracing.recording import fingerprint
from fedort.algorithms.tracing.rehearsal import (
    Rehearsal,
    Rehearse,
    learn_from_server,
    warn_of_unset_by_server,
)
from fedort.algorithms.tracing.tensor import NeedsVector
from fedort.algorithms.tracing.variables import OURS, Layouts, VariableKey
from fedort.config.settings import LocalSettings
from fedort.core.errors import suggestion
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import OWN_WEIGHTS, Method, Program, Stage, Variable
from fedort.store.bundle import NEXT_VALUE

log = logging.getLogger(__name__)

_METHODS: tuple[Method, ...] = ("begin", "step", "finish")
_MOST_TRACES = 20
_UNSTEADY = (
    "it computes something else each time that it is traced. A Python counter or a random draw would be "
    "fixed in the graph: use client.steps, client.round and client.scratch, and keep `self` unchanged"
)


@dataclass(frozen=True)
class AlgorithmTrace:
    """A program without its parts, with the losses from which those are prepared."""

    program: Program
    layouts: Layouts
    losses: dict[str, TracedLoss]


def trace(
    algorithm: Algorithm,
    local: LocalSettings,
    split: ParameterSplit,
    values: Values | None = None,
    rehearse: Rehearse = lambda sent: Rehearsal({}),
    debugging: bool = False,
) -> AlgorithmTrace:
    """Trace the algorithm again and again, until a trace tells nothing new of its variables.

    When `debugging`, its Python may look at values, and what it prints is left out.
    """
    shapes = {p.name: p.shape for p in split.whole.trainable}
    layouts = Layouts(shapes, tuple(name for name in split.personal_names if name in shapes))
    statistics = [p.name for p in split.whole.parameters if p.role == "statistic"]
    is_ours, subject = is_built_in(algorithm), type(algorithm).__name__

    def once() -> AlgorithmTrace | None:
        before, tracing = (
            copy.deepcopy(layouts),
            Tracing(layouts, statistics, values, debugging, local.micro_batch_size or 0),
        )
        needs, errors = _trace_methods(algorithm, local, tracing)
        # The surest news comes first, since a layout that has been guessed stays.
        if layouts == before and (not needs or any(role == "server" for role, _ in needs)):
            learn_from_server(layouts, rehearse, may_guess=not (needs or errors))
        if layouts == before:
            layouts.known |= dict.fromkeys(needs)
        if layouts != before:
            return None
        if errors:
            raise errors[0]
        return _assemble(algorithm, tracing)

    with blaming(subject), _silenced() if debugging else nullcontext():
        try:
            traced = next(filter(None, (once() for _ in range(_MOST_TRACES))), None)
        finally:  # it may be the cause of an error
            if not is_ours:
                warn_of_unset_by_server(subject, layouts, rehearse)
        again = traced if is_ours or debugging else once()
        if not (traced and again and traced.program.fingerprint == again.program.fingerprint):
            raise TraceError(_UNSTEADY)
    if not (is_ours or debugging):  # a branch that was not taken may set it
        _warn_of_unset(subject, traced)
    return traced


def _trace_methods(
    algorithm: Algorithm, local: LocalSettings, tracing: Tracing
) -> tuple[list[VariableKey], list[Exception]]:
    """Trace each method as far as it goes, since a later one may show the shape that an earlier one lacked.

    Returns the variables that were used as vectors, and the errors.
    """
    needs, errors = list[VariableKey](), list[Exception]()
    for name in _METHODS:
        method = TracedMethod(name, tracing)
        try:
            getattr(algorithm, name)(ClientView(method, local), *[method.batch()] * (name == "step"))
            method.close()
        except NeedsVector as need:
            needs += need.args
        except Exception as error:
            errors.append(error)
    return needs, errors


def _assemble(algorithm: Algorithm, tracing: Tracing) -> AlgorithmTrace:
    layouts, graphs = tracing.layouts, [model.graph for _, model, _ in tracing.stages]
    read, written = _touched(graphs)
    own: VariableKey = ("kept", algorithm.own_weights or "")
    variables = []
    for key in sorted(layouts.known):
        variable = _variable(key, layouts, OWN_WEIGHTS if key == own else "")
        is_accumulated = key[0] == "kept" and key[1] in layouts.accumulated
        if is_accumulated or not (read | written).isdisjoint(variable.tensors):
            variables.append(variable)
    if algorithm.own_weights and (
        layouts.of(own) is not None or own[1] in layouts.accumulated or not _is_set(own, layouts, written)
    ):
        raise TraceError(
            f"own_weights is {own[1]!r}, so a vector must be assigned to client.kept[{own[1]!r}]"
        )

    stages = tuple(
        Stage(method, model.SerializeToString(), over, tracing.piece_size * (over and method == "step"))
        for method, model, over in tracing.stages
    )
    facts = [
        (stage.method, stage.piece_size or stage.over_data, fingerprint(g))
        for stage, g in zip(stages, graphs, strict=True)
    ]
    channels = [(variable.key, variable.shape, variable.accumulates) for variable in variables]
    program = Program(fingerprint(onnx.GraphProto(), facts, channels), tuple(variables), stages)
    called = {
        a.s.decode() for graph in graphs for node in graph.node for a in node.attribute if a.name == "part"
    }
    return AlgorithmTrace(
        program, layouts, {name: loss for name, loss in tracing.losses.items() if name in called}
    )


def _variable(key: VariableKey, layouts: Layouts, stored_as: str = "") -> Variable:
    (role, name), tensors = key, dict(layouts.tensors(key).values())
    accumulates = role == "sent" and name in layouts.accumulated
    return Variable(role, name, stored_as or f"{role}/{name}", tensors, layouts.of(key) is None, accumulates)


def _touched(graphs: list[onnx.GraphProto]) -> tuple[set[str], set[str]]:
    """The tensors that any of these graphs reads, and those that any writes."""
    read = {value.name for graph in graphs for value in graph.input}
    return read, {value.name.removeprefix(NEXT_VALUE) for graph in graphs for value in graph.output}


def _is_set(key: VariableKey, layouts: Layouts, written: set[str]) -> bool:
    return any(name in written for name, _ in layouts.tensors(key).values())


def _warn_of_unset(subject: str, traced: AlgorithmTrace) -> None:
    """A variable that is never set reads as zero, but is more often a slip of the pen."""
    _, written = _touched([onnx.load_from_string(stage.graph).graph for stage in traced.program.stages])
    theirs = [v for v in traced.program.of("scratch", "kept") if not v.name.startswith(OURS)]
    assigned = [v for v in theirs if v.name in traced.layouts.accumulated or written.intersection(v.tensors)]
    for variable in theirs:
        if variable not in assigned:
            others = [other.name for other in assigned if other.role == variable.role]
            hint = f"; {suggestion(variable.name, others)}" if others else ""
            log.warning(
                "%s reads client.%s[%r] and never sets it%s", subject, variable.role, variable.name, hint
            )


@contextmanager
def _silenced() -> Iterator[None]:
    """Switch off `print` and `breakpoint`, which would show made-up values. A debugger keeps its terminal."""
    originals = builtins.print, sys.breakpointhook
    builtins.print = sys.breakpointhook = lambda *arguments, **options: None
    try:
        yield
    finally:
        builtins.print, sys.breakpointhook = originals
