"""Building a Scan from a Python function."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fedort.graph.builder import Value, op
from fedort.graph.nodes import building, fresh_name, make_node
from fedort.preparation.tracing.trace import assume, dtype, rank, trace

# From the states, one slice of each sequence and the body so far, to the next states and what to emit.
Body = Callable[[Sequence[Value], Sequence[Value], ir.Graph], Sequence[Value]]


def scan(
    step: Body,
    states: Sequence[Value],
    sequences: Sequence[Value],
    like: Sequence[Value] | None = None,
    reverse: bool = False,
) -> Sequence[Value]:
    """Build a Scan. Returns the final states, and then what was emitted, stacked in order.

    `like` gives values shaped as the states and sequences are, where those cannot be traced themselves.
    """
    inputs = []
    for at, model in enumerate(like or [*states, *sequences]):
        found = trace(model)
        inputs.append(ir.Value(name=fresh_name()))
        samples = found.samples if at < len(states) else [sample[0, ...] for sample in found.samples]
        assume(inputs[-1], replace(found, samples=samples, from_data=True))
    body = ir.Graph(inputs, [], nodes=[], name=fresh_name())
    with building(body):
        body.outputs.extend(
            [op.Identity(v) for v in step(inputs[: len(states)], inputs[len(states) :], body)]
        )
    for value in [*body.inputs, *body.outputs]:
        declare(value, like=value)
    emitted = len(body.outputs) - len(states)
    return make_node(
        "Scan",
        [*states, *sequences],
        len(body.outputs),
        body=body,
        num_scan_inputs=len(sequences),
        scan_input_directions=[1] * len(sequences) if reverse else None,
        scan_output_directions=[1] * emitted if reverse and emitted else None,
    ).outputs


def declare(value: Value, like: Value) -> None:
    """Give a value the type and rank of another, which ORT needs at the edges of a Scan's body."""
    value.dtype, value.shape = ir.DataType.from_numpy(dtype(like)), ir.Shape([None] * rank(like))
