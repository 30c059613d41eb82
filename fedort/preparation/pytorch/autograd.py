"""Finds where autograd would stop, since a graph keeps neither `detach()` nor `no_grad()`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn


class Reach(NamedTuple):
    """The parameters that do not get the whole gradient of a graph, by name."""

    none: list[str]
    partial: list[str]  # some of their paths to the outputs are detached


def gradient_reach(module: nn.Module, run: Callable[[], Iterable[torch.Tensor]]) -> Reach:
    """Run a module forward and backward. `run` calls it, and returns its outputs."""
    parameters = dict(module.named_parameters())
    with torch.enable_grad(), _Detachments() as watch:
        outputs = [output.sum() for output in run() if output.requires_grad]
    try:
        # Not autograd.grad, which a checkpointed layer refuses.
        torch.autograd.backward(outputs, retain_graph=True)
        reached = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
        module.zero_grad()
        torch.autograd.backward(watch.detached, [torch.ones_like(tensor) for tensor in watch.detached])
    except RuntimeError:  # such as an in-place change, which a graph does not mind
        return Reach([name for name, parameter in parameters.items() if not parameter.requires_grad], [])
    return Reach(
        [name for name in parameters if name not in reached],
        [name for name, parameter in reached.items() if parameter.grad is not None],
    )


class _Detachments(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects the tensors that have a gradient and get detached."""

    def __init__(self) -> None:
        super().__init__()
        self.detached: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.detach, torch.detach) and args and args[0].requires_grad:
            self.detached.append(args[0])
        return function(*args, **kwargs or {})
