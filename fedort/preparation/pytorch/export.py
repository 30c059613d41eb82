"""Traces a module into an ONNX graph that keeps all that training needs."""

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
from fedort.preparation.pytorch.example import Example
from fedort.preparation.pytorch.working_copy import working_copy
from fedort.preparation.weights.provenance import PADDING_ROW, ROLE

log = logging.getLogger(__name__)

_OPSET = 17
_TRACED, _OTHER = 2, 3  # batch sizes. BatchNorm needs two examples, and a batch of one would broadcast
_TOLERANCE = 1e-2  # of an output's range, which leaves room for 16-bit floats
_BY_HAND = 'export it yourself, as docs/models.md shows, and pass model=onnx.load("model.onnx")'


@dataclass(frozen=True)
class Export:
    """A module as a graph, with what only the [model] table can say about it."""

    model: onnx.ModelProto
    ties: tuple[tuple[str, ...], ...]  # parameters that are views of one tensor
    is_random_in_evaluation: bool


def export_module(module: nn.Module, example_input: Any) -> Export:
    """Export a module. It is left as it was, and so is PyTorch's random generator."""
    example = Example.read(example_input, module)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about a call that the user did not write
        expected, is_random = _evaluate(module, example)
        model = _trace(module, example, free_batch=True)
        traced_size, other_size = _agreement(model, example, expected)
        if traced_size and not other_size and not is_random:
            # The size is built into the graph, as by len(x). `prepare` can free a batch that is declared so.
            model = _trace(module, example, free_batch=False)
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


def _trace(module: nn.Module, example: Example, free_batch: bool) -> onnx.ModelProto:
    twin, file = working_copy(module), io.BytesIO()
    with torch.no_grad(), _running(example):
        outputs = dict(_named(example.call(twin, *example.batch(_TRACED).values())))
    if not outputs:
        raise InputError("it returns no tensor; let forward return a tensor, or a tuple or dict of them")
    if free_batch:
        _warn_of_moving_buffers(module, twin)

    twin = working_copy(module)  # that call has moved the running statistics
    forward = twin.forward
    twin.forward = lambda *inputs: tuple(value for _, value in _named(example.call(forward, *inputs)))
    try:
        torch.onnx.export(
            twin,
            tuple(example.batch(_TRACED).values()),
            file,
            dynamo=False,  # which keeps each BatchNorm's mode, and needs no further package
            opset_version=_OPSET,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,  # or it stores equal weights once
            input_names=list(example.tensors),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in example.tensors if free_batch},
        )
    except Exception as error:
        raise InputError(f"PyTorch cannot export it: {_gist(error)}. Change that, or {_BY_HAND}") from error
    model = onnx.ModelProto.FromString(file.getvalue())
    _restore_tensors(model.graph, module)
    return model


def _restore_tensors(graph: onnx.GraphProto, module: nn.Module) -> None:
    """Give each initializer the value that it had before tracing, and record what it is in the module."""
    tensors = module.state_dict(keep_vars=True)
    padding = {id(m.weight): m.padding_idx for m in module.modules() if isinstance(m, nn.Embedding)}
    for initializer in graph.initializer:
        if (tensor := tensors.get(initializer.name)) is None:
            continue
        initializer.raw_data = (
            tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        )
        declared = next(value for value in graph.input if value.name == initializer.name)
        record = graph.value_info.add(name=declared.name, type=declared.type).metadata_props
        graph.input.remove(declared)
        role = "weight" if tensor.requires_grad else "frozen"
        record.add(key=ROLE, value=role if isinstance(tensor, nn.Parameter) else "constant")
        if padding.get(id(tensor)) is not None:
            record.add(key=PADDING_ROW, value=str(padding[id(tensor)]))


def _agreement(
    model: onnx.ModelProto, example: Example, expected: list[dict[str, Array]]
) -> list[bool | None]:
    """Whether the graph in inference form gives the expected outputs at each batch size, or None if it fails.

    `prepare` explains a graph that does not run.
    """
    inference = ir.from_proto(model)
    to_inference_form(list(inference.graph.all_nodes()), _OPSET)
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
            f"it fails on example_input ({example}): {_gist(error)}. Give the inputs as forward takes them, "
            "without the labels, and with the batch as the first axis of each, such as x[:2]"
        ) from error


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}".rstrip(". ")
