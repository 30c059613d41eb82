"""Moves a run's weights into a PyTorch module, by their names. PyTorch is imported only for that."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, listing, shape_text
from fedort.store.bundle import Bundle
from fedort.store.export import trained_model
from fedort.store.onnx_files import SplitModel

log = logging.getLogger(__name__)


class Module(Protocol):
    """A `torch.nn.Module`."""

    def named_modules(self) -> Any: ...

    def state_dict(self, *, keep_vars: bool = ...) -> Any: ...


def unwrapped(module: Any) -> Any:
    """The module inside `torch.compile` or `DataParallel`, which put a prefix before every name."""
    import torch

    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def tensors_of(module: Module) -> dict[str, Any]:
    """The module's own parameters and buffers, a tied one under each of its names."""
    module.named_modules()  # what is no module fails here, before PyTorch is looked for
    return dict(unwrapped(module).state_dict(keep_vars=True))


def as_array(tensor: Any) -> Array:
    """A tensor's values, exactly, in a type that NumPy has."""
    tensor = tensor.detach().cpu()
    return np.asarray(tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor)


def load_into(module: Module, bundle: Bundle, weights: Weights) -> None:
    """Give the module the values that an export would have. Unless all of them fit, none is changed."""
    tensors, name = tensors_of(module), type(module).__name__
    import torch

    values = _values(trained_model(bundle, weights), bundle, tensors)
    if missing := [key for key in values if key not in tensors]:
        raise InputError(
            f"{name} has no {listing(missing, 3)}; it has {listing(tensors, 3)}. Pass a module like the one "
            "that was trained. An ONNX file that was exported by hand must have kept the parameters' names"
        )
    first_names: dict[int, str] = {}
    for key, value in values.items():
        if value.shape != tensors[key].shape:
            raise InputError(
                f"{name}: {key} has shape {shape_text(tensors[key].shape)}, and the trained one "
                f"{shape_text(value.shape)}; pass a module like the one that was trained"
            )
        first = first_names.setdefault(id(tensors[key]), key)
        if first != key and not np.array_equal(values[first], value):
            raise InputError(f"{name} ties {key} to {first}, but they were trained apart; untie them")
    with torch.no_grad():
        for key, value in values.items():  # in place, so ties, devices and optimizers' references hold
            exact = value.astype(np.float32) if value.dtype.name == "bfloat16" else value.copy()
            tensors[key].copy_(torch.from_numpy(exact))
    parameters = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, torch.nn.Parameter)}
    if others := [key for key, tensor in parameters.items() if id(tensor) not in first_names]:
        log.warning("%s: %s is not in the trained graph, and stays as it was", name, listing(others, 3))


def _values(model: SplitModel, bundle: Bundle, tensors: Mapping[str, Any]) -> dict[str, Array]:
    """The graph's weights and statistics, and those of its constants that the module has too."""
    learned = {tensor.name for tensor in bundle.index.tensors if tensor.role != "constant"}
    return {name: values() for name, values in model.arrays().items() if name in learned or name in tensors}
