"""A copy of the user's module that is fit for tracing, so that their own is never run or changed."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fedort.core.errors import InputError


def working_copy(module: nn.Module) -> nn.Module:
    """A copy on the CPU, in training mode. If the module is in that mode, each layer keeps its own."""
    _refuse_untrainable(module)
    # deepcopy refuses a tensor that was computed from parameters, such as weight_norm's.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in (*vars(layer).values(), *layer.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        twin = copy.deepcopy(module, computed).cpu()
    except Exception as error:
        raise InputError(f"it cannot be copied ({error}); make copy.deepcopy work on it") from error
    if not twin.training:
        twin.train()
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase) and layer.dropout and type(layer) in (nn.RNN, nn.GRU, nn.LSTM):
            layer.forward = partial(_layer_by_layer, layer)
        elif type(layer) is nn.RMSNorm:
            layer.forward = partial(_rms_norm, layer)
    return twin


def _refuse_untrainable(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("it is compiled to TorchScript; pass the module that it was made from")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} is lazy, and has no shape yet; call the module on a batch first")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum is None:
            raise InputError(f"{name} has momentum=None, which ONNX's BatchNorm lacks; give it a number")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq):
            raise InputError(f"{name} has max_norm or scale_grad_by_freq, which ONNX lacks; leave that out")


def _layer_by_layer(rnn: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """A recurrent module's `forward` with Dropout between single layers. The exporter refuses it inside."""
    ways, finals = 1 + rnn.bidirectional, []
    options = {"bias": rnn.bias, "batch_first": rnn.batch_first, "bidirectional": rnn.bidirectional}
    options |= {"nonlinearity": rnn.nonlinearity} if isinstance(rnn, nn.RNN) else {}
    for at in range(rnn.num_layers):
        single = type(rnn)(rnn.hidden_size * ways if at else rnn.input_size, rnn.hidden_size, **options)
        for name in list(single.state_dict()):
            setattr(single, name, getattr(rnn, name.replace("_l0", f"_l{at}")))
        if at and isinstance(input, PackedSequence):
            input = input._replace(data=nn.functional.dropout(input.data, rnn.dropout, rnn.training))
        elif at:
            input = nn.functional.dropout(input, rnn.dropout, rnn.training)
        own = slice(at * ways, (at + 1) * ways)
        state = (
            tuple(part[own] for part in hx) if isinstance(hx, tuple | list) else hx if hx is None else hx[own]
        )
        input, final = single(input, state)
        finals.append(final)
    is_lstm = isinstance(rnn, nn.LSTM)
    return input, tuple(map(torch.cat, zip(*finals, strict=True))) if is_lstm else torch.cat(finals)


def _rms_norm(norm: nn.RMSNorm, x: torch.Tensor) -> torch.Tensor:
    """RMSNorm in plain operators, since the exporter has no rule for it."""
    eps = torch.finfo(x.dtype).eps if norm.eps is None else norm.eps
    y = x * torch.rsqrt((x * x).mean(tuple(range(-len(norm.normalized_shape), 0)), keepdim=True) + eps)
    return y if norm.weight is None else y * norm.weight
