"""Traces a module into an ONNX graph that keeps all that training needs."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.engine.runtime import cpu_session
from fedort.preparation.passes.modes import to_inference_form
from fedort.preparation.passes.noise_off import random_nodes, switch_off_noise
from fedort.preparation.pytorch.autograd import Reach, gradient_reach
from fedort.preparation.pytorch.example import Example
from fedort.preparation.pytorch.exporters import gist, to_onnx
from fedort.preparation.pytorch.working_copy import working_copy
from fedort.preparation.weights.provenance import PADDING_ROW, ROLE

log = logging.getLogger(__name__)

_TRACED, _OTHER = 2, 3  # batch sizes. BatchNorm needs two examples, and a batch of one would broadcast
_TOLERANCE = 1e-2  # of an output's range, which leaves room for 16-bit floats


@dataclass(frozen=True)
class Export:
    """A module as a graph, with what only the [model] table can say about it."""

    model: onnx.ModelProto
    ties: tuple[tuple[str, ...], ...]  # parameters that are views of one tensor
    is_random_in_evaluation: bool


def export_module(module: nn.Module, example_input: Any) -> Export:
    """Export a module. It is left as it was, and so is PyTorch's random generator."""
    example = Example.read(example_input, module)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about a call that the user did not write
        expected, is_random = _evaluate(module, example)
        outputs, reach = _try_training(module, example)
        model = _trace(module, example, outputs, reach, free_batch=True)
        traced_size, other_size = _agreement(model, example, expected)
        if traced_size and not other_size and not is_random:
            # The size is built into the graph, as by len(x). `prepare` can free a batch that is declared so.
            model = _trace(module, example, outputs, reach, free_batch=False)
    if traced_size and other_size is False and not is_random:
        log.warning(
            "%s computes with the batch size, and its export takes that for %d; write x.shape[0] for len(x)",
            type(module).__name__,
            _TRACED,
        )
    if traced_size is False and not is_random:
        log.warning(
            "%s computes something else in eval mode than its export, which follows training mode with "
            "only BatchNorm, Dropout and noise switched off. The test scores are the export's",
            type(module).__name__,
        )
    return Export(model, _views(module, {tensor.name for tensor in model.graph.initializer}), is_random)


def _evaluate(module: nn.Module, example: Example) -> tuple[list[dict[str, Array]], bool]:
    """The module's outputs in eval mode at both batch sizes, and whether they took random numbers."""
    twin, state = working_copy(module).eval(), torch.get_rng_state()
    with torch.no_grad(), _running(example):
        results = [example.call(twin, *example.batch(size).values()) for size in (_TRACED, _OTHER)]
    outputs = [{name: value.double().numpy() for name, value in _named(result)} for result in results]
    return outputs, not torch.equal(state, torch.get_rng_state())


def _try_training(module: nn.Module, example: Example) -> tuple[list[str], Reach]:
    """The names of the outputs in training mode, and the parameters that do not get the whole gradient."""
    twin, outputs = working_copy(module), dict[str, torch.Tensor]()

    def run() -> Iterable[torch.Tensor]:
        with _running(example):
            outputs.update(_named(example.call(twin, *example.batch(_TRACED).values())))
        return outputs.values()

    reach = gradient_reach(twin, run)
    if not outputs:
        raise InputError("it returns no tensor; let forward return a tensor, or a tuple or dict of them")
    if reach.partial:
        log.warning(
            "%s uses detach(), .data or no_grad() on a value made from %s. ONNX has no such thing, so "
            "training will differ from PyTorch's",
            type(module).__name__,
            listing(reach.partial, 3),
        )
    _warn_of_moving_buffers(module, twin)
    return list(outputs), reach


def _trace(
    module: nn.Module, example: Example, outputs: list[str], reach: Reach, free_batch: bool
) -> onnx.ModelProto:
    def flattened() -> nn.Module:
        """A fresh copy that takes and returns plain tensors."""
        fresh = working_copy(module)
        forward = fresh.forward
        fresh.forward = lambda *inputs: tuple(value for _, value in _named(example.call(forward, *inputs)))
        return fresh

    model = to_onnx(flattened, example.batch(_TRACED), outputs, free_batch)
    _restore_tensors(model.graph, module, reach)
    return model


def _restore_tensors(graph: onnx.GraphProto, module: nn.Module, reach: Reach) -> None:
    """Give each initializer the value that it had before tracing, and record what it is in the module."""
    tensors = module.state_dict(keep_vars=True)
    fixed = {id(module.get_parameter(name)) for name in reach.none}  # a tied one has several names
    padding = {id(module.get_parameter(name)): row for name, row in reach.padding.items()}
    _remove(graph.input, {initializer.name for initializer in graph.initializer})
    _remove(graph.value_info, tensors.keys())
    for initializer in graph.initializer:
        if (tensor := tensors.get(initializer.name)) is None:
            continue
        flat = tensor.detach().cpu().reshape(-1).contiguous()
        initializer.raw_data = flat.view(torch.uint8).numpy().tobytes()
        declared = onnx.helper.make_tensor_type_proto(initializer.data_type, initializer.dims)
        record = graph.value_info.add(name=initializer.name, type=declared).metadata_props
        role = "frozen" if id(tensor) in fixed else "weight"
        record.add(key=ROLE, value=role if isinstance(tensor, nn.Parameter) else "constant")
        if id(tensor) in padding:
            record.add(key=PADDING_ROW, value=str(padding[id(tensor)]))


def _remove(values: Any, names: Collection[str]) -> None:
    for at in reversed(range(len(values))):
        if values[at].name in names:
            del values[at]


def _agreement(
    model: onnx.ModelProto, example: Example, expected: list[dict[str, Array]]
) -> list[bool | None]:
    """Whether the graph in inference form gives the expected outputs at each batch size, or None if it fails.

    `prepare` explains a graph that does not run.
    """
    inference = ir.from_proto(model)
    to_inference_form(list(inference.graph.all_nodes()), inference.opset_imports[""])
    if random_nodes(inference):
        switch_off_noise(inference)
    names, verdicts = [value.name for value in model.graph.output], list[bool | None]([None, None])
    try:
        session = cpu_session(ir.to_proto(inference).SerializeToString(), threads=1, optimize=False)
        for at, size in enumerate((_TRACED, _OTHER)):
            batch = example.batch(size)
            outputs = session.run(
                None, {value.name: batch[value.name].numpy() for value in model.graph.input}
            )
            # Training mode may add outputs, as Inception's does.
            verdicts[at] = all(any(_is_close(got, want) for got in outputs) for want in expected[at].values())
    except Exception as error:  # ORT's errors share no narrower base
        log.debug("the export's %s could not be compared with the module's: %s", listing(names), error)
    return verdicts


def _is_close(actual: Array, expected: Array) -> bool:
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-6)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, _TOLERANCE * scale, True)


def _warn_of_moving_buffers(module: nn.Module, used: nn.Module) -> None:
    """Only BatchNorm's buffers can follow the data, so name any other that a call has changed."""
    before = dict(module.named_buffers())
    moved = [
        name
        for name, buffer in used.named_buffers()
        if not isinstance(used.get_submodule(name.rpartition(".")[0]), nn.modules.batchnorm._BatchNorm)
        and name in before
        and not torch.equal(buffer, before[name].cpu())
    ]
    if moved:
        log.warning(
            "%s changes %s as it runs, which training will not do", type(module).__name__, listing(moved)
        )


def _views(module: nn.Module, exported: set[str]) -> tuple[tuple[str, ...], ...]:
    """Groups of distinct parameters that share their memory, as after `b.weight.data = a.weight.data.T`."""
    groups = defaultdict(list)
    for name, parameter in module.named_parameters():
        if name in exported and parameter.numel():
            groups[parameter.data_ptr()].append(name)
    return tuple(tuple(names) for names in groups.values() if len(names) > 1)


def _named(result: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a module returned: `output`, `output_0` and so on, or else by their own names."""
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, value in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _named(value, f"{name}_{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for at, value in enumerate(result):
            yield from _named(value, f"{name or 'output'}_{at}")


@contextmanager
def _running(example: Example) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"it fails on example_input ({example}): {gist(error)}. Give the inputs as forward takes them, "
            "without the labels, and with the batch as the first axis of each, such as x[:2]"
        ) from error
