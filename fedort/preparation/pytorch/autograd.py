"""Finds where autograd would stop, since a graph keeps no `detach()`, `no_grad()` or `padding_idx`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

_DETACHING = (torch.Tensor.detach, torch.detach, torch.Tensor.data.__get__)


class Reach(NamedTuple):
    """The parameters that do not get the whole gradient of a graph, by name."""

    none: list[str]
    partial: list[str]  # some of their paths to the outputs are detached
    padding: dict[str, int]  # an embedding's row that gets none


def gradient_reach(module: nn.Module, run: Callable[[], Iterable[torch.Tensor]]) -> Reach:
    """Run a module forward and backward. `run` calls it, and returns its outputs."""
    parameters = dict(module.named_parameters())
    with torch.enable_grad(), _Detachments() as watch:
        outputs = [output.sum() for output in run() if output.requires_grad]
    padding = {name: watch.padding[id(p)] for name, p in parameters.items() if id(p) in watch.padding}
    try:
        # Not autograd.grad, which a checkpointed layer refuses.
        torch.autograd.backward(outputs, retain_graph=True)
        reached = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
        module.zero_grad()
        torch.autograd.backward(watch.detached, [torch.ones_like(tensor) for tensor in watch.detached])
    except RuntimeError:  # such as an in-place change, which a graph does not mind
        return Reach(
            [name for name, parameter in parameters.items() if not parameter.requires_grad], [], padding
        )
    return Reach(
        [name for name in parameters if name not in reached],
        [name for name, parameter in reached.items() if parameter.grad is not None],
        padding,
    )


class _Detachments(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects the tensors that have a gradient and are cut off from it, and embeddings' padding rows."""

    def __init__(self) -> None:
        super().__init__()
        self.detached: list[torch.Tensor] = []
        self.padding: dict[int, int] = {}  # by the table's id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if function is nn.functional.embedding and kwargs["padding_idx"] is not None:
            self.padding[id(args[1])] = kwargs["padding_idx"] % len(args[1])
        # A custom function's forward, such as a checkpointed layer's, has both kinds of gradient off.
        is_no_grad = not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()
        if function in _DETACHING or (is_no_grad and torch.is_tensor(result) and result.is_floating_point()):
            self.detached += [x for x in args if torch.is_tensor(x) and x.requires_grad]
        return result
