"""Operators that move values without repeating any, so that the gradient just moves back."""

import numpy as np

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attributes, make_node
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.tracing.shapes import join, reshape_like, size_of, zeros_like
from fedort.preparation.tracing.trace import rank, shapes


@rule("Identity", "Cast", "CastLike", "Dropout")  # every float is float32, and Dropout is switched off
def identity(s: Step) -> Value:
    return s.g


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(s: Step) -> Value:
    return reshape_like(s.g, s.x)


@rule("Transpose")
def transpose(s: Step) -> Value:
    order = s("perm", range(rank(s.x))[::-1])
    return op.Transpose(s.g, perm=np.argsort(order).tolist()) if rank(s.x) > 1 else s.g


@rule("Concat")
def concat(s: Step) -> list[Value]:
    sizes = join(*(size_of(x, s("axis")) for x in s.node.inputs))
    return list(make_node("Split", [s.g, sizes], len(s.node.inputs), axis=s("axis")).outputs)


@rule("Split")
def split(s: Step) -> Value:
    parts = [zeros_like(y) if g is None else g for y, g in zip(s.node.outputs, s.gradients, strict=True)]
    return op.Concat(*parts, axis=s("axis", 0))


@rule("Trilu", "ReverseSequence")
def own_adjoint(s: Step) -> Value:
    return op(s.node.op_type, s.g, *s.node.inputs[1:], **attributes(s.node))


@rule("SpaceToDepth")
def space_to_depth(s: Step) -> Value:
    return op.DepthToSpace(s.g, blocksize=s("blocksize"))


@rule("DepthToSpace")
def depth_to_space(s: Step) -> Value:
    gradient = op.SpaceToDepth(s.g, blocksize=s("blocksize"))
    if s("mode", "DCR") == "DCR":
        return gradient
    order = np.arange(shapes(s.x)[0][1]).reshape(s("blocksize") ** 2, -1).T
    return op.Gather(gradient, order.ravel(), axis=1)
