"""Exports a transformers model to ONNX with its parameters' names, ties and roles, and checks the result."""

import inspect
import io
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from fedort.core.errors import InputError
from fedort.engine.runtime import gist as ort_gist
from fedort.graph.builder import IR_VERSION
from fedort.graph.structure import cloned, prune, redirect, set_array
from fedort.preparation.checks.oracles import close, runner
from fedort.preparation.passes.modes import to_inference_form
from fedort.preparation.passes.transposed_linear import transposed_linear
from fedort.preparation.pytorch.exporters import gist, mark_training_norms
from fedort.preparation.weights.provenance import PADDING_ROW, ROLE

Inputs = dict[str, torch.Tensor]

_TOLERANCE = 1e-3  # of the largest logit
_INNER = "inner."


class _Logits(nn.Module):  # type: ignore[misc]
    def __init__(self, inner: Any, names: list[str]) -> None:
        super().__init__()
        self.inner, self._names = inner, names
        self._options = (
            {"use_cache": False} if "use_cache" in inspect.signature(inner.forward).parameters else {}
        )

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.inner(**dict(zip(self._names, inputs, strict=True)), **self._options).logits


def made_up_text(module: Any, with_types: bool, batch: int, length: int) -> Inputs:
    """Rows of differing lengths, padded on the right."""
    config, random = module.config.get_text_config(), np.random.default_rng(length)
    mask = np.arange(length) < length - 2 * np.arange(batch)[:, None]
    pad = getattr(config, "pad_token_id", None) or 0
    ids = random.choice(np.setdiff1d(np.arange(config.vocab_size), [pad]), mask.shape)
    arrays = {"input_ids": np.where(mask, ids, pad), "attention_mask": mask}
    arrays |= {"token_type_ids": mask & (np.arange(length) > 2)} if with_types else {}
    return {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}


def made_up_pictures(shape: tuple[int, ...], batch: int) -> Inputs:
    return {
        "pixel_values": torch.from_numpy(
            np.random.default_rng(batch).standard_normal((batch, *shape), np.float32)
        )
    }


def export_graph(module: Any, traced: Inputs, other: Inputs) -> ir.Model:
    """The module's logits in training mode, for any batch and length. `other` inputs check them."""
    wrapped, buffers = _Logits(module, list(traced)), {name: b.clone() for name, b in module.named_buffers()}
    with torch.no_grad():
        expected = wrapped.eval()(*other.values()).numpy()
    free = {0: "batch"} | ({1: "length"} if "input_ids" in traced else {})
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                wrapped.train(),
                tuple(traced.values()),
                dynamo=True,
                optimize=False,
                verbose=False,
                input_names=list(traced),
                output_names=["logits"],
                dynamic_shapes=(tuple(free for _ in traced),),
            )
    except Exception as error:
        raise InputError(
            f"PyTorch cannot export this architecture: {gist(error.__cause__ or error)}"
        ) from error
    model: ir.Model = program.model
    mark_training_norms(model.graph, wrapped)
    model.graph.outputs[:] = model.graph.outputs[:1]
    model.graph.metadata_props.clear()
    model.ir_version = min(model.ir_version, IR_VERSION)
    _name_parameters(model.graph, module, buffers)
    transposed_linear(model.graph)
    prune(model.graph)
    for node in model.graph:  # `prepare` makes up such names too
        node.name = str(node.name).replace("fedort/", "gemm/")
        for value in node.outputs:
            value.name = str(value.name).replace("fedort/", "gemm/")
    _check(model, other, expected)
    return model


def _name_parameters(graph: ir.Graph, module: nn.Module, buffers: Mapping[str, torch.Tensor]) -> None:
    """Give each tensor of the module one initializer, under its first name and with its role."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(tensor): name for name, tensor in module.named_parameters()}
    padding = {id(m.weight): m.padding_idx for m in module.modules() if isinstance(m, nn.Embedding)}
    named: dict[str, ir.Value] = {}
    for value in list(graph.initializers.values()):
        del graph.initializers[str(value.name)]
        name = str(value.name).removeprefix(_INNER)
        value.name = name = first_names.get(id(parameter := parameters.get(name)), name)
        if name in named:
            redirect(value.uses(), named[name])
            continue
        value.metadata_props.clear()
        value.metadata_props[ROLE] = (
            "constant" if parameter is None else "weight" if parameter.requires_grad else "frozen"
        )
        if parameter is not None and (row := padding.get(id(parameter))) is not None:
            value.metadata_props[PADDING_ROW] = str(row)
        tensor = buffers.get(name) if parameter is None else parameter
        set_array(value, value.const_value.numpy() if tensor is None else tensor.detach().numpy())  # type: ignore[union-attr]
        graph.register_initializer(named.setdefault(name, value))


def _check(model: ir.Model, inputs: Inputs, expected: Any) -> None:
    to_inference_form(list((copy := cloned(model)).graph.all_nodes()), model.opset_imports[""])
    try:
        (actual,) = runner(copy)({name: tensor.numpy() for name, tensor in inputs.items()})
    except Exception as error:  # ORT's errors share no narrower base
        raise InputError(f"its export to ONNX does not run: {ort_gist(error)}") from None
    real = inputs["attention_mask"].numpy() > 0 if expected.ndim == 3 else slice(None)
    if actual.shape != expected.shape or not close(expected[real], actual[real], _TOLERANCE).all():
        raise InputError(
            "its export to ONNX gives other logits than the original, so this architecture is not supported"
        )
