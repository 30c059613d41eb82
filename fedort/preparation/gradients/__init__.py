"""Reverse-mode differentiation, with one short rule for each operator.

An operator either has a rule here, or the model is refused by that node's name.
"""

from fedort.preparation.gradients import (  # noqa: F401 (importing them registers their rules)
    activations,
    arithmetic,
    branch,
    convolution,
    indexing,
    kernels,
    linear,
    movement,
    normalization,
    pooling,
    reductions,
    resize,
    scan,
)
from fedort.preparation.gradients.backward import Step, backward, flow

__all__ = ["Step", "backward", "flow"]
