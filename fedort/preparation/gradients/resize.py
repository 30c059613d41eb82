"""Resize, in any of its modes."""

import numpy as np

from fedort.graph.builder import Value, op
from fedort.graph.nodes import attributes, inputs_of
from fedort.preparation.gradients.backward import Step, rule
from fedort.preparation.gradients.indexing import by_tracking
from fedort.preparation.refusal import no_gradient, refuse
from fedort.preparation.tracing.shapes import identity_matrix, join, size_of
from fedort.preparation.tracing.trace import rank, shapes, trace


@rule("Resize")
def resize(s: Step) -> Value:
    """The gradient of Resize.

    Interpolation is linear along each axis, and resizing an identity matrix reveals its coefficients.
    """
    if s("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise no_gradient(
            s.node, "fedort has no gradient for tf_crop_and_resize", "with a Slice and a plain Resize"
        )
    if s("mode", "nearest") == "nearest":
        return by_tracking(s, s.node.inputs[1:])
    if s("keep_aspect_ratio_policy", "stretch") != "stretch" and trace(s.x).elastic:
        # Its scales are not those of the rounded sizes, and the self-check can try only a few sizes.
        raise refuse(s.node, "keep_aspect_ratio_policy needs an input of fixed size; set model.input_shape")

    axes = rank(s.x)
    scales = inputs_of(s.node, 3)[2]
    by_scale = scales is not None and trace(scales).samples[0].size > 0
    settings = attributes(s.node) | {"axes": None, "keep_aspect_ratio_policy": None}
    gradient = s.g
    for at, axis in enumerate(axis % axes for axis in s("axes", range(axes))):
        if by_scale:
            changes = any(sample[at] != 1 for sample in trace(scales).samples)
            target = [join(np.ones(3, np.float32), op.Gather(scales, [at]))]
        else:
            changes = any(x[axis] != y[axis] for x, y in zip(shapes(s.x), shapes(s.y), strict=False))
            changes |= trace(s.x).elastic and axis >= 2
            target = [None, join([1, 1], size_of(s.x, axis), size_of(s.y, axis))]
        if changes:
            eye = op.Unsqueeze(identity_matrix(size_of(s.x, axis)), [0, 1])
            coefficients = op.Transpose(op.Squeeze(op.Resize(eye, None, *target, **settings), [0, 1]))
            swap = list(range(axes))
            swap[axis], swap[-1] = swap[-1], swap[axis]
            gradient = op.Transpose(op.MatMul(op.Transpose(gradient, perm=swap), coefficients), perm=swap)
    return gradient
