"""The example input with which a module is traced."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from fedort.core.errors import InputError, shape_text

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a module. Its tensors become the graph's inputs, and the rest is fixed."""

    arguments: dict[str, Any]  # by their names in `forward`
    by_name: bool

    @classmethod
    def read(cls, given: Any, module: torch.nn.Module) -> Self:
        """Take an array or tensor, a tuple of arguments, or a dict of keyword arguments."""
        if by_name := isinstance(given, Mapping):
            named = dict(given)
        else:
            values = given if isinstance(given, tuple | list) else (given,)
            parameters = inspect.signature(module.forward).parameters.values()
            names = [parameter.name for parameter in parameters if parameter.kind in _BY_POSITION]
            names += [f"input_{at}" for at in range(len(names), len(values))]
            named = dict(zip(names, values, strict=False))
        floats = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
        example = cls({name: _argument(name, value, floats) for name, value in named.items()}, by_name)
        if not example.tensors:
            raise InputError("example_input holds no tensor or array; give a batch of inputs, such as x[:2]")
        return example

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    def batch(self, size: int) -> dict[str, torch.Tensor]:
        """Copies of the first examples, repeated if there are too few."""
        return {name: value[torch.arange(size) % len(value)] for name, value in self.tensors.items()}

    def call(self, forward: Any, *tensors: torch.Tensor) -> Any:
        """Call `forward` with other tensors in place of the example's."""
        arguments = self.arguments | dict(zip(self.tensors, tensors, strict=True))
        return forward(**arguments) if self.by_name else forward(*arguments.values())

    def __str__(self) -> str:
        return ", ".join(
            f"{name}: {str(value.dtype).removeprefix('torch.')} of shape {shape_text(value.shape)}"
            for name, value in self.tensors.items()
        )


def _argument(name: str, value: Any, floats: torch.dtype) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value) if hasattr(value, "__array__") else None
        if array is None or array.dtype.kind not in "biuf":
            what = type(value).__name__ if array is None else f"an array of {array.dtype.name}"
            raise InputError(f"example_input: {name} must be a tensor or an array of numbers, not {what}")
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if not value.ndim or not len(value):
        raise InputError(
            f"example_input: {name} has shape {shape_text(value.shape)}, and its first axis must be a batch "
            "of one example or more"
        )
    # NumPy's default is float64, and data is converted to the model's type too.
    return value.detach().to("cpu", floats if value.is_floating_point() else value.dtype)
